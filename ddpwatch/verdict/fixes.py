"""The fixes that a check's evidence and the step history's have in common."""

SKIPPED_STEP = (
    "Skip a step on all ranks or on none: all-reduce the flag that decides it. Under Join, the "
    "optimizer's state and the scheduler fall behind on ranks with fewer batches; even out the "
    "batches, or call monitor.resync() after each epoch."
)
SKIPPED_OPTIMIZER = (
    "Step every optimizer on all ranks or on none: all-reduce the flag that decides it."
)
HYPERPARAMETERS = (
    "Step and restore the scheduler on every rank. Give ReduceLROnPlateau a metric that was "
    "averaged over the ranks."
)
WRITTEN = (
    "Look for code that changes weights between steps on some ranks or from local data: "
    "load_state_dict, .data assignments, Embedding(max_norm=...), or another optimizer whose "
    "gradients are not averaged."
)
NOT_WRAPPED = (
    "Wrap the model, model = DistributedDataParallel(model), and call the wrapper. If you average "
    "gradients by hand, all-reduce every one of them before each step."
)
UNMANAGED = (
    "Make them part of the model, and add, replace or unfreeze them before wrapping; otherwise "
    "wrap the model again, or all-reduce their gradients yourself."
)
TIED = (
    "Sum them over those stages before each step, as Megatron's finalize_model_grads does: set "
    "config.finalize_model_grads_func, or call it yourself."
)
REDUNDANT = (
    "First see whether these ranks are fed the same batch, with the same dropout seed, as "
    'tensor-parallel ranks must be: ddpwatch.check({"input": x}, group=...) tells. Only if they '
    "are, and each sees just a part of the activations, all-reduce these gradients."
)
GRADIENTS_MODIFIED = (
    "Between backward and step, treat gradients alike on all ranks: clip by a norm that is the "
    "same everywhere, draw noise from a shared seed, and keep one loss scale. Check any "
    "communication hook too."
)
OPTIMIZER_STATE = (
    "Load the optimizer's state_dict on every rank, and reset it on all ranks or on none."
)
RANDOMNESS = (
    "Give stochastic rounding and noise in the optimizer a generator that is seeded alike on all "
    "ranks, and look for settings that it keeps outside param_groups. If the ranks gather its "
    "result after step(), attach with optimizer=None and call monitor.step() after the gather."
)

#pragma once

#include <vector>

#include "kernels.h"

namespace ddpwatch::cpu {

// Adds spans[i] to results[i], on at most `max_threads` threads, the caller's included.
// Either every span has strides, or none.
void read_spans(ReadSpan read, const std::vector<Span>& spans, Sums* results, unsigned max_threads);

}  // namespace ddpwatch::cpu

# Alerts for jobs watched by ddpwatch, whether they are scraped, pushed or written to a textfile.
# Each links to the runbook, which Prometheus serves if --web.user-assets names its folder.
#
# No rule fires on absence: to Prometheus, a job that has finished looks like one that has crashed.

groups:
  - name: ddpwatch
    rules:
      # A Pushgateway or a textfile keeps a dead job's last values forever. The second test keeps
      # a live job in when its host's clock is behind.
      - record: ddpwatch:recent
        expr: |
          time() - last_over_time(ddpwatch_export_timestamp_seconds[10m]) < 600
          or changes(ddpwatch_export_timestamp_seconds[10m]) > 0

      # A killed job never says that it has stopped, but a live one exports every 30 s at least.
      - record: ddpwatch:running
        expr: ddpwatch_running == 1 and changes(ddpwatch_export_timestamp_seconds[3m]) > 0

      # `increase` cannot see what a counter had counted before its first scrape.
      - record: ddpwatch:young
        expr: time() - last_over_time(ddpwatch_attach_timestamp_seconds[10m]) < 600

      # A job that raises is scraped once and dies. Hence no `for`, and a window that outlasts
      # Alertmanager's group_interval. The counter catches what was repaired between two scrapes.
      - alert: DdpwatchDiverged
        expr: |
          (
            max_over_time(ddpwatch_diverged[10m]) == 1
            or increase(ddpwatch_incidents_total[10m]) > 0
            or (last_over_time(ddpwatch_incidents_total[10m]) > 0 and ddpwatch:young)
          )
          and ddpwatch:recent
        labels:
          severity: critical
        annotations:
          summary: Replicas diverged in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}[10m]" $labels.job $labels.instance $labels.run $labels.monitor -}}
            {{ range printf "max_over_time(ddpwatch_cause%s) == 1" $of | query | sortByLabel "cause" -}}
            Cause: {{ .Labels.cause }}
            {{ else -}}
            The replicas were back in sync before they were scraped.
            {{ end -}}
            {{ range printf "max_over_time(ddpwatch_first_bad_step%s) > 0" $of | query -}}
            First seen at step: {{ printf "%.0f" .Value }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_safe_step%s) and last_over_time(ddpwatch_diverged%s) > 0" $of $of | query -}}
            {{ if ge .Value 0.0 }}Restart from a checkpoint of step {{ printf "%.0f" .Value }} or earlier.{{ else }}No check has proved a step good.{{ end }}
            {{ range printf "last_over_time(ddpwatch_steps_from_attach%s) == 1" $of | query -}}
            Steps count from attach, so add the starting step if the job was resumed.
            {{ end -}}
            {{ end -}}
            {{ range printf "topk(1, last_over_time(ddpwatch_last_good_checkpoint_timestamp_seconds%s))" $of | query -}}
            Last good checkpoint: {{ .Labels.path }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_repairs_total%s) > 0" $of | query -}}
            Repairs so far: {{ printf "%.0f" .Value }}
            {{ end -}}
            {{ range printf "sort_desc(topk(3, last_over_time(ddpwatch_tensor_drift_ratio%s)))" $of | query -}}
            Tensor: {{ .Labels.tensor }}{{ .Labels.element }}, drift {{ printf "%.2g" .Value }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_suspect_device%s)" $of | query | sortByLabel "rank" -}}
            {{ if eq .Labels.fault "divergence" -}}
            Rank: {{ .Labels.rank }} on {{ .Labels.host }}{{ if .Labels.uuid }}, {{ .Labels.device }}, {{ .Labels.uuid }}{{ end }}
            {{ end -}}
            {{ end -}}
            {{ range printf "max_over_time(ddpwatch_diverged_ranks%s) > 1" $of | query -}}
            Ranks that may be at fault: {{ printf "%.0f" .Value }}
            {{ end -}}
            {{ range printf "topk by (fault) (1, last_over_time(ddpwatch_report_timestamp_seconds%s))" $of | query -}}
            {{ if eq .Labels.fault "divergence" }}Report: {{ .Labels.path }}
            {{ end -}}
            {{ end -}}
            The fix is in rank 0's log and in the report.
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchdiverged'

      # The advice on restarting repeats DdpwatchDiverged's, so change both. A YAML anchor cannot
      # share part of a string, and Prometheus does not share templates between annotations.
      - alert: DdpwatchNonFiniteWeights
        expr: max_over_time(ddpwatch_non_finite_tensors[10m]) > 0 and ddpwatch:recent
        labels:
          severity: critical
        annotations:
          summary: NaN or Inf in the weights of {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}[10m]" $labels.job $labels.instance $labels.run $labels.monitor -}}
            {{ range printf "last_over_time(ddpwatch_tensor_non_finite%s)" $of | query | sortByLabel "tensor" -}}
            Tensor: {{ .Labels.tensor }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_suspect_device%s)" $of | query | sortByLabel "rank" -}}
            {{ if eq .Labels.fault "non_finite" -}}
            Rank: {{ .Labels.rank }} on {{ .Labels.host }}{{ if .Labels.uuid }}, {{ .Labels.device }}, {{ .Labels.uuid }}{{ end }}
            {{ end -}}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_safe_step%s) and last_over_time(ddpwatch_non_finite_tensors%s) > 0" $of $of | query -}}
            {{ if ge .Value 0.0 }}Restart from a checkpoint of step {{ printf "%.0f" .Value }} or earlier.{{ else }}No check has proved a step good.{{ end }}
            {{ range printf "last_over_time(ddpwatch_steps_from_attach%s) == 1" $of | query -}}
            Steps count from attach, so add the starting step if the job was resumed.
            {{ end -}}
            {{ end -}}
            {{ range printf "topk(1, last_over_time(ddpwatch_last_good_checkpoint_timestamp_seconds%s))" $of | query -}}
            Last good checkpoint: {{ .Labels.path }}
            {{ end -}}
            {{ range printf "topk by (fault) (1, last_over_time(ddpwatch_report_timestamp_seconds%s))" $of | query -}}
            {{ if eq .Labels.fault "non_finite" }}Report: {{ .Labels.path }}
            {{ end -}}
            {{ end -}}
            Tensors with NaN or Inf: {{ $value }}
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchnonfiniteweights'

      - alert: DdpwatchResumeFailed
        expr: max_over_time(ddpwatch_failed_resume[10m]) == 1 and ddpwatch:recent
        labels:
          severity: critical
        annotations:
          summary: The resume of {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }} failed verification
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}[10m]" $labels.job $labels.instance $labels.run $labels.monitor -}}
            The job does not hold what was saved, or its checkpoint was saved during a fault.
            {{ range printf "topk(1, last_over_time(ddpwatch_last_good_checkpoint_timestamp_seconds%s))" $of | query -}}
            Last good checkpoint: {{ .Labels.path }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_suspect_device%s)" $of | query | sortByLabel "rank" -}}
            {{ if eq .Labels.fault "failed_resume" -}}
            Rank: {{ .Labels.rank }} on {{ .Labels.host }}{{ if .Labels.uuid }}, {{ .Labels.device }}, {{ .Labels.uuid }}{{ end }}
            {{ end -}}
            {{ end -}}
            {{ range printf "topk by (fault) (1, last_over_time(ddpwatch_report_timestamp_seconds%s))" $of | query -}}
            {{ if eq .Labels.fault "failed_resume" }}Report: {{ .Labels.path }}
            {{ end -}}
            {{ end -}}
            No step of this run is good. The fix is in rank 0's log and in the report.
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchresumefailed'

      - alert: DdpwatchWrongComputation
        expr: |
          sum without (code) (max_over_time(ddpwatch_warning{code="wrong_computation"}[10m])) == 1
          and ddpwatch:recent
        labels:
          severity: critical
        annotations:
          summary: A device computes wrongly in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}[10m]" $labels.job $labels.instance $labels.run $labels.monitor -}}
            {{ range printf "last_over_time(ddpwatch_device_wrong_computations%s)" $of | query | sortByLabel "rank" -}}
            Rank: {{ .Labels.rank }} on {{ .Labels.host }}, {{ .Labels.device }}{{ with .Labels.uuid }}, {{ . }}{{ end }}
            Failures: {{ printf "%.0f" .Value }}, mostly of {{ .Labels.computation }}
            {{ end -}}
            {{ range printf "topk by (fault) (1, last_over_time(ddpwatch_report_timestamp_seconds%s))" $of | query -}}
            {{ if eq .Labels.fault "wrong_computation" }}Report: {{ .Labels.path }}
            {{ end -}}
            {{ end -}}
            Restart the job without that device. No checkpoint is known to be free of its errors.
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchwrongcomputation'

      # These say that checks have stopped, or that training has gone wrong. The job may soon die
      # of it, so the window is that of a divergence.
      - alert: DdpwatchWarning
        expr: |
          max_over_time(ddpwatch_warning{code!~"low_coverage|graph_hides_gathers|rounding_noise|frozen_weights_changed|wrong_computation"}[10m]) == 1
          and ignoring (code) ddpwatch:recent
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.code }} in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}'
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}[10m]" $labels.job $labels.instance $labels.run $labels.monitor -}}
            {{ range printf "last_over_time(ddpwatch_safe_step%s) >= 0" $of | query -}}
            Last step proved good: {{ printf "%.0f" .Value }}{{ range printf "last_over_time(ddpwatch_steps_from_attach%s) == 1" $of | query }}, counted from attach{{ end }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_record_info%s)" $of | query -}}
            Record: {{ .Labels.path }}
            {{ end -}}
            Rank 0's log has the fix, in the line that ends with [{{ $labels.code }}].
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchwarning'

      # From here on, each `for` outlasts the window of ddpwatch:running, so that the way in which
      # a job ended raises no alert.
      #
      # Both times come from the job's own clock. Ten minutes are allowed for compiling,
      # evaluating and saving.
      - alert: DdpwatchChecksStalled
        expr: |
          ddpwatch_export_timestamp_seconds - ddpwatch_last_check_timestamp_seconds
            > 3 * ddpwatch_check_interval_seconds + 600
          and ddpwatch:running
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Checks have stalled in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}[10m]" $labels.job $labels.instance $labels.run $labels.monitor -}}
            {{ range printf "last_over_time(ddpwatch_safe_step%s) >= 0" $of | query -}}
            Last step proved good: {{ printf "%.0f" .Value }}{{ range printf "last_over_time(ddpwatch_steps_from_attach%s) == 1" $of | query }}, counted from attach{{ end }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_record_info%s)" $of | query -}}
            Record: {{ .Labels.path }}
            {{ end -}}
            Rank 0 is alive, but the last check was {{ $value | humanizeDuration }} ago.
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchchecksstalled'

      - alert: DdpwatchRanksMissing
        expr: ddpwatch_missing_ranks > 0 and ddpwatch:running
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Ranks do not answer checks in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: |-
            {{ $of := printf "{job=%q,instance=%q,run=%q,monitor=%q}" $labels.job $labels.instance $labels.run $labels.monitor -}}
            {{ range printf "ddpwatch_rank_missing%s" $of | query | sortByLabel "rank" -}}
            Rank: {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}
            {{ end -}}
            {{ $of = print $of "[10m]" -}}
            {{ range printf "last_over_time(ddpwatch_safe_step%s) >= 0" $of | query -}}
            Last step proved good: {{ printf "%.0f" .Value }}{{ range printf "last_over_time(ddpwatch_steps_from_attach%s) == 1" $of | query }}, counted from attach{{ end }}
            {{ end -}}
            {{ range printf "last_over_time(ddpwatch_record_info%s)" $of | query -}}
            Record: {{ .Labels.path }}
            {{ end -}}
            Ranks that are not being compared: {{ $value }}
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchranksmissing'

      # Under Join, the rank with the most data ends each epoch alone. Peers that stay idle for
      # three hours are no longer excused: they may have detached, or lost the schedule. FSDP in a
      # CUDA graph has its shards checked, and gets DdpwatchSetupWarning.
      - alert: DdpwatchNothingCompared
        expr: |
          sum without (status) (ddpwatch_last_check_status{status=~"inconclusive|nothing_to_compare"}) > 0
          and ddpwatch:running
          unless (ddpwatch_idle_ranks > 0 and min_over_time(ddpwatch_idle_ranks[3h]) == 0)
          unless (
            sum without (status) (ddpwatch_last_check_status{status="nothing_to_compare"}) > 0
            and ignoring (code) ddpwatch_warning{code="graph_hides_gathers"} == 1
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Nothing is being compared in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: No parameter has a replica, no peer answers, or a rank does not step. A divergence would go unseen.
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchnothingcompared'

      # These describe how the job is set up, and hold for as long as it runs. Page nobody for them.
      - alert: DdpwatchSetupWarning
        expr: |
          ddpwatch_warning{code=~"low_coverage|graph_hides_gathers|rounding_noise|frozen_weights_changed"} == 1
          and ignoring (code) ddpwatch:running
        for: 5m
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.code }} in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}'
          description: Rank 0's log has the fix, in the line that ends with [{{ $labels.code }}].
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchsetupwarning'

      - alert: DdpwatchMonitorErrors
        expr: |
          (
            sum without (stage) (increase(ddpwatch_errors_total[15m])) > 0
            or increase(ddpwatch_dropped_checks_total[15m]) > 0
            or (sum without (stage) (ddpwatch_errors_total) > 0 and ddpwatch:young)
          )
          and ddpwatch:running
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: ddpwatch has faults in {{ $labels.instance }}{{ with $labels.run }} (run {{ . }}){{ end }}
          description: Training goes on, but checks or outputs are failing. The job's log says why.
          runbook: '{{ $externalURL }}/user/runbook.html#ddpwatchmonitorerrors'

# docs/operations/runbook.md has an entry for each alert. Several processes report the same lag and backlog, hence `max`.
# `namespace` keeps deployments apart where a Prometheus adds that label, and does nothing where it does not.
groups:
  - name: safepoint-pipeline
    rules:
      - alert: SafepointConsumerLagging
        expr: max by (namespace, consumer, topic) (safepoint_consumer_lag_seconds) > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.consumer }} is {{ $value | humanizeDuration }} behind on {{ $labels.topic }}."
          runbook: docs/operations/runbook.md#safepointconsumerlagging

      - alert: SafepointLagNearRetention
        expr: |
          max by (namespace, consumer, topic) (safepoint_consumer_lag_seconds)
            / on (namespace, topic) group_left min by (namespace, topic) (safepoint_topic_retention_seconds) > 0.25
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.consumer }} has used {{ $value | humanizePercentage }} of the retention of {{ $labels.topic }}."
          runbook: docs/operations/runbook.md#safepointlagnearretention

      - alert: SafepointLagUnknown
        expr: |
          absent(safepoint_consumer_lag_seconds)
            or count by (namespace) (safepoint_ready) unless count by (namespace) (safepoint_consumer_lag_seconds)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No process reports lag, so the lag alerts cannot fire."
          runbook: docs/operations/runbook.md#safepointlagunknown

      - alert: SafepointConsumerMissing
        expr: |
          count by (namespace, consumer) (safepoint_consumer_lag_records)
            unless on (namespace, consumer) safepoint_consumed_records_total
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No copy of the {{ $labels.consumer }} is running."
          runbook: docs/operations/runbook.md#safepointconsumermissing

      - alert: SafepointServiceDown
        expr: up{job="safepoint"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          runbook: docs/operations/runbook.md#safepointservicedown

      - alert: SafepointServiceUnready
        expr: safepoint_ready == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.component }} at {{ $labels.instance }} is not ready."
          runbook: docs/operations/runbook.md#safepointserviceunready

      - alert: SafepointServerUnreachable
        expr: avg by (namespace, server) (safepoint_server_up) <= 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Half of the services or more cannot use {{ $labels.server }}."
          runbook: docs/operations/runbook.md#safepointserverunreachable

      - alert: SafepointDeadLetters
        expr: sum by (namespace, consumer) (increase(safepoint_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.consumer }} could not use some records."
          runbook: docs/operations/runbook.md#safepointdeadletters

      - alert: SafepointPartitionPaused
        expr: sum by (namespace, consumer) (safepoint_paused_partitions) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.consumer }} waits at a record that it cannot use."
          runbook: docs/operations/runbook.md#safepointpartitionpaused

      - alert: SafepointSpansRejected
        expr: sum by (namespace) (increase(safepoint_spans_total{result="rejected"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The collector rejects spans."
          runbook: docs/operations/runbook.md#safepointspansrejected

  - name: safepoint-agents
    rules:
      - alert: SafepointBoundariesFailing
        expr: sum by (namespace) (increase(safepoint_boundary_failures_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Agents cannot save their checkpoints."
          runbook: docs/operations/runbook.md#safepointboundariesfailing

      - alert: SafepointBoundariesSlow
        expr: histogram_quantile(0.99, sum by (namespace, le) (rate(safepoint_boundary_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One boundary in a hundred takes {{ $value | humanizeDuration }} or more."
          runbook: docs/operations/runbook.md#safepointboundariesslow

      - alert: SafepointEventsShed
        expr: sum by (namespace) (increase(safepoint_ephemeral_shed_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Agents are dropping ephemeral checkpoints."
          runbook: docs/operations/runbook.md#safepointeventsshed

      - alert: SafepointRunsFailing
        expr: |
          sum by (namespace) (increase(safepoint_runs_ended_total{status="failed"}[15m])) >= 5
            and sum by (namespace) (increase(safepoint_runs_ended_total{status="failed"}[15m]))
              / sum by (namespace) (increase(safepoint_runs_ended_total[15m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of runs end in failure."
          runbook: docs/operations/runbook.md#safepointrunsfailing

      - alert: SafepointWorkersFull
        expr: |
          sum by (namespace) (safepoint_worker_runs{state="held"})
            / sum by (namespace) (safepoint_worker_runs{state="limit"}) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The workers have no room, so new runs wait."
          runbook: docs/operations/runbook.md#safepointworkersfull

      - alert: SafepointContextMisses
        expr: |
          sum by (namespace) (increase(safepoint_context_reads_total{result="miss"}[15m]))
            / sum by (namespace) (increase(safepoint_context_reads_total[15m])) > 0.5
            and sum by (namespace) (increase(safepoint_stagings_total[15m])) >= 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of context reads find nothing staged."
          runbook: docs/operations/runbook.md#safepointcontextmisses

      - alert: SafepointGatewayErrors
        expr: |
          sum by (namespace) (rate(safepoint_gateway_requests_total{status=~"5.."}[5m]))
            / sum by (namespace) (rate(safepoint_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway fails {{ $value | humanizePercentage }} of its requests."
          runbook: docs/operations/runbook.md#safepointgatewayerrors

      - alert: SafepointWebhooksRefused
        expr: |
          sum by (namespace, source) (rate(safepoint_webhooks_total{result=~"unauthorized|invalid"}[10m]))
            / sum by (namespace, source) (rate(safepoint_webhooks_total[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most webhooks from {{ $labels.source }} are refused."
          runbook: docs/operations/runbook.md#safepointwebhooksrefused

  - name: safepoint-conversations
    rules:
      - alert: SafepointMessagesUnanswered
        expr: max by (namespace, conversation) (safepoint_message_age_seconds) > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A message to {{ $labels.conversation }} has waited {{ $value | humanizeDuration }} for its reply."
          runbook: docs/operations/runbook.md#safepointmessagesunanswered

      - alert: SafepointTurnsFailing
        expr: |
          sum by (namespace, conversation) (increase(safepoint_turns_total{outcome="failed"}[15m])) >= 5
            and sum by (namespace, conversation) (increase(safepoint_turns_total{outcome="failed"}[15m]))
              / sum by (namespace, conversation) (increase(safepoint_turns_total[15m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of the turns of {{ $labels.conversation }} fail."
          runbook: docs/operations/runbook.md#safepointturnsfailing

  - name: safepoint-decisions
    rules:
      - alert: SafepointEffectsInDoubt
        expr: max by (namespace, waits_for) (safepoint_effects_in_doubt) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Effects in doubt wait for a {{ $labels.waits_for }}: {{ $value }}."
          runbook: docs/operations/runbook.md#safepointeffectsindoubt

      - alert: SafepointReviewsWaiting
        expr: max by (namespace, kind) (safepoint_review_age_seconds{kind!="sample"}) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The oldest {{ $labels.kind }} review has waited {{ $value | humanizeDuration }}."
          runbook: docs/operations/runbook.md#safepointreviewswaiting

      - alert: SafepointCommittedClaimsWrong
        expr: |
          sum by (namespace) (increase(safepoint_review_decisions_total{kind="sample", outcome="overridden"}[1d])) >= 5
            and sum by (namespace) (increase(safepoint_review_decisions_total{kind="sample", outcome="overridden"}[1d]))
              / sum by (namespace) (increase(safepoint_review_decisions_total{kind="sample", outcome=~"approved|overridden"}[1d]))
              > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Reviewers override more than 10% of the committed claims that they sample."
          runbook: docs/operations/runbook.md#safepointcommittedclaimswrong

      - alert: SafepointErrorBudgetAlarm
        expr: sum by (namespace, cause) (increase(safepoint_budget_alarms_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "An error budget has dropped its threshold ({{ $labels.cause }}), and holds its field's claims."
          runbook: docs/operations/runbook.md#safepointerrorbudgetalarm

      - alert: SafepointErrorBudgetStuck
        expr: |
          sum by (namespace, reason) (
            increase(safepoint_verdict_reasons_total{reason=~"budget_unavailable|too_many_labels"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The gate holds claims that it has no error budget for ({{ $labels.reason }})."
          runbook: docs/operations/runbook.md#safepointerrorbudgetstuck

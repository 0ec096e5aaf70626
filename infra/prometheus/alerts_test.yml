# `promtool test rules alerts_test.yml`. A value is a minute. Each alert is quiet at first, and then fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: ConsumerLagging
    interval: 1m
    input_series:
      - series: safepoint_consumer_lag_seconds{consumer="gate", topic="claims", instance="a"}
        values: 1x5 90 1x13 60+60x10
      - series: safepoint_consumer_lag_seconds{consumer="gate", topic="claims", instance="b"}
        values: 1x19 55+60x10
      - series: safepoint_consumer_lag_seconds{consumer="tracer", topic="steps", instance="a"}
        values: 2x30
    alert_rule_test:
      - {alertname: SafepointConsumerLagging, eval_time: 6m}
      - alertname: SafepointConsumerLagging
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, consumer: gate, topic: claims}
            exp_annotations:
              summary: "The gate is 2m 55s behind on claims."
              runbook: docs/operations/runbook.md#safepointconsumerlagging

  - name: LagNearRetention
    interval: 1m
    input_series:
      - series: safepoint_consumer_lag_seconds{consumer="persister", topic="checkpoints"}
        values: 86400x20 181440x10
      - series: safepoint_topic_retention_seconds{topic="checkpoints"}
        values: 604800x30
      - series: safepoint_consumer_lag_seconds{consumer="tracer", topic="steps"}
        values: 181440x30
      - series: safepoint_topic_retention_seconds{topic="steps"}
        values: 2592000x30
    alert_rule_test:
      - {alertname: SafepointLagNearRetention, eval_time: 20m}
      - alertname: SafepointLagNearRetention
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: critical, consumer: persister, topic: checkpoints}
            exp_annotations:
              summary: "The persister has used 30% of the retention of checkpoints."
              runbook: docs/operations/runbook.md#safepointlagnearretention

  - name: LagUnknown
    interval: 1m
    input_series:
      - series: safepoint_consumer_lag_seconds{consumer="gate", topic="claims"}
        values: 0x20 stale
    alert_rule_test:
      - {alertname: SafepointLagUnknown, eval_time: 20m}
      - alertname: SafepointLagUnknown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No process reports lag, so the lag alerts cannot fire."
              runbook: docs/operations/runbook.md#safepointlagunknown

  - name: ConsumerMissing
    interval: 1m
    input_series:
      - series: safepoint_consumer_lag_records{consumer="gate", topic="claims"}
        values: 0x30
      - series: safepoint_consumed_records_total{consumer="gate", instance="a"}
        values: 0x5 stale
      - series: safepoint_consumed_records_total{consumer="gate", instance="b"}
        values: 0x20 stale
    alert_rule_test:
      - {alertname: SafepointConsumerMissing, eval_time: 20m}
      - alertname: SafepointConsumerMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, consumer: gate}
            exp_annotations:
              summary: "No copy of the gate is running."
              runbook: docs/operations/runbook.md#safepointconsumermissing

  - name: ServiceDown
    interval: 1m
    input_series:
      - series: up{job="safepoint", instance="a"}
        values: 1x20 0x10
      - series: up{job="another", instance="b"}
        values: 0x30
    alert_rule_test:
      - {alertname: SafepointServiceDown, eval_time: 20m}
      - alertname: SafepointServiceDown
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: warning, job: safepoint, instance: a}
            exp_annotations:
              summary: "a does not answer scrapes."
              runbook: docs/operations/runbook.md#safepointservicedown

  - name: ServiceUnready
    interval: 1m
    input_series:
      - series: safepoint_ready{component="gate", instance="a"}
        values: 1x18 0 0 1 0x10
    alert_rule_test:
      - {alertname: SafepointServiceUnready, eval_time: 20m}
      - alertname: SafepointServiceUnready
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, component: gate, instance: a}
            exp_annotations:
              summary: "The gate at a is not ready."
              runbook: docs/operations/runbook.md#safepointserviceunready

  - name: ServerUnreachable
    interval: 1m
    input_series:
      - series: safepoint_server_up{server="redis", instance="a"}
        values: 0x30
      - series: safepoint_server_up{server="redis", instance="b"}
        values: 1x20 0x10
      - series: safepoint_server_up{server="redis", instance="c"}
        values: 1x20 0x10
    alert_rule_test:
      - {alertname: SafepointServerUnreachable, eval_time: 20m}
      - alertname: SafepointServerUnreachable
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: critical, server: redis}
            exp_annotations:
              summary: "Half of the services or more cannot use redis."
              runbook: docs/operations/runbook.md#safepointserverunreachable

  - name: DeadLetters
    interval: 1m
    input_series:
      - series: safepoint_dead_letters_total{consumer="gate"}
        values: 3x20 4x10
    alert_rule_test:
      - {alertname: SafepointDeadLetters, eval_time: 20m}
      - alertname: SafepointDeadLetters
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, consumer: gate}
            exp_annotations:
              summary: "The gate could not use some records."
              runbook: docs/operations/runbook.md#safepointdeadletters

  - name: PartitionPaused
    interval: 1m
    input_series:
      - series: safepoint_paused_partitions{consumer="persister"}
        values: 0x4 1x10
    alert_rule_test:
      - {alertname: SafepointPartitionPaused, eval_time: 6m}
      - alertname: SafepointPartitionPaused
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, consumer: persister}
            exp_annotations:
              summary: "The persister waits at a record that it cannot use."
              runbook: docs/operations/runbook.md#safepointpartitionpaused

  - name: SpansRejected
    interval: 1m
    input_series:
      - series: safepoint_spans_total{result="exported"}
        values: 0+100x30
      - series: safepoint_spans_total{result="rejected"}
        values: 0x20 1x10
    alert_rule_test:
      - {alertname: SafepointSpansRejected, eval_time: 20m}
      - alertname: SafepointSpansRejected
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The collector rejects spans."
              runbook: docs/operations/runbook.md#safepointspansrejected

  - name: BoundariesFailing
    interval: 1m
    input_series:
      - series: safepoint_boundary_failures_total
        values: 0x17 9 9 9 9 9+5x10
    alert_rule_test:
      - {alertname: SafepointBoundariesFailing, eval_time: 20m}
      - alertname: SafepointBoundariesFailing
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Agents cannot save their checkpoints."
              runbook: docs/operations/runbook.md#safepointboundariesfailing

  - name: BoundariesSlow
    interval: 1m
    input_series:
      - series: safepoint_boundary_seconds_bucket{le="0.25"}
        values: 0+100x20 2000x20
      - series: safepoint_boundary_seconds_bucket{le="1"}
        values: 0+100x41
      - series: safepoint_boundary_seconds_bucket{le="+Inf"}
        values: 0+100x41
    alert_rule_test:
      - {alertname: SafepointBoundariesSlow, eval_time: 20m}
      - alertname: SafepointBoundariesSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "One boundary in a hundred takes 992.5ms or more."
              runbook: docs/operations/runbook.md#safepointboundariesslow

  - name: EventsShed
    interval: 1m
    input_series:
      - series: safepoint_ephemeral_shed_total
        values: 0x20 50x10
    alert_rule_test:
      - {alertname: SafepointEventsShed, eval_time: 20m}
      - alertname: SafepointEventsShed
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Agents are dropping ephemeral checkpoints."
              runbook: docs/operations/runbook.md#safepointeventsshed

  - name: RunsFailing
    interval: 1m
    input_series:
      - series: safepoint_runs_ended_total{status="completed"}
        values: 0+100x40
      - series: safepoint_runs_ended_total{status="failed"}
        values: 0+1x20 50+30x20
    alert_rule_test:
      - {alertname: SafepointRunsFailing, eval_time: 20m}
      - alertname: SafepointRunsFailing
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "More than 5% of runs end in failure."
              runbook: docs/operations/runbook.md#safepointrunsfailing

  - name: WorkersFull
    interval: 1m
    input_series:
      - series: safepoint_worker_runs{state="limit"}
        values: 100x40
      - series: safepoint_worker_runs{state="held"}
        values: 80x20 100x20
    alert_rule_test:
      - {alertname: SafepointWorkersFull, eval_time: 20m}
      - alertname: SafepointWorkersFull
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The workers have no room, so new runs wait."
              runbook: docs/operations/runbook.md#safepointworkersfull

  - name: ContextMisses
    interval: 1m
    input_series:
      - series: safepoint_context_reads_total{result="hit"}
        values: 0+90x20 1800x40
      - series: safepoint_context_reads_total{result="miss"}
        values: 0+10x20 300+100x40
      - series: safepoint_stagings_total{result="made"}
        values: 0+100x60
    alert_rule_test:
      - {alertname: SafepointContextMisses, eval_time: 20m}
      - alertname: SafepointContextMisses
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "100% of context reads find nothing staged."
              runbook: docs/operations/runbook.md#safepointcontextmisses

  - name: GatewayErrors
    interval: 1m
    input_series:
      - series: safepoint_gateway_requests_total{status="409"}
        values: 0+90x40
      - series: safepoint_gateway_requests_total{status="503"}
        values: 0x20 10+10x20
    alert_rule_test:
      - {alertname: SafepointGatewayErrors, eval_time: 20m}
      - alertname: SafepointGatewayErrors
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The gateway fails 10% of its requests."
              runbook: docs/operations/runbook.md#safepointgatewayerrors

  - name: WebhooksRefused
    interval: 1m
    input_series:
      - series: safepoint_webhooks_total{source="twilio", result="accepted"}
        values: 0+90x20 1800x40
      - series: safepoint_webhooks_total{source="twilio", result="unauthorized"}
        values: 0+1x20 110+90x40
    alert_rule_test:
      - {alertname: SafepointWebhooksRefused, eval_time: 20m}
      - alertname: SafepointWebhooksRefused
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, source: twilio}
            exp_annotations:
              summary: "Most webhooks from twilio are refused."
              runbook: docs/operations/runbook.md#safepointwebhooksrefused

  - name: MessagesUnanswered
    interval: 1m
    input_series:
      - series: safepoint_message_age_seconds{conversation="support", instance="a"}
        values: 3x10 60+60x10
      - series: safepoint_message_age_seconds{conversation="support", instance="b"}
        values: 3x10 60+60x10
      - series: safepoint_message_age_seconds{conversation="sales", instance="a"}
        values: 40x20
    alert_rule_test:
      - {alertname: SafepointMessagesUnanswered, eval_time: 12m}
      - alertname: SafepointMessagesUnanswered
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, conversation: support}
            exp_annotations:
              summary: "A message to support has waited 5m 0s for its reply."
              runbook: docs/operations/runbook.md#safepointmessagesunanswered

  - name: TurnsFailing
    interval: 1m
    input_series:
      - series: safepoint_turns_total{conversation="support", outcome="answered"}
        values: 0+100x60
      - series: safepoint_turns_total{conversation="support", outcome="interrupted"}
        values: 0+30x60
      - series: safepoint_turns_total{conversation="support", outcome="failed"}
        values: 0+1x20 40+20x40
    alert_rule_test:
      - {alertname: SafepointTurnsFailing, eval_time: 20m}
      - alertname: SafepointTurnsFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, conversation: support}
            exp_annotations:
              summary: "More than 5% of the turns of support fail."
              runbook: docs/operations/runbook.md#safepointturnsfailing

  - name: EffectsInDoubt
    interval: 1m
    input_series:
      - series: safepoint_effects_in_doubt{waits_for="person", instance="a"}
        values: 0x10 2x30
      - series: safepoint_effects_in_doubt{waits_for="person", instance="b"}
        values: 0x10 2x30
    alert_rule_test:
      - {alertname: SafepointEffectsInDoubt, eval_time: 20m}
      - alertname: SafepointEffectsInDoubt
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, waits_for: person}
            exp_annotations:
              summary: "Effects in doubt wait for a person: 2."
              runbook: docs/operations/runbook.md#safepointeffectsindoubt

  - name: ReviewsWaiting
    interval: 1m
    input_series:
      - series: safepoint_review_age_seconds{kind="proposal"}
        values: 2400+60x40
      - series: safepoint_review_age_seconds{kind="sample"}
        values: 90000x40
    alert_rule_test:
      - {alertname: SafepointReviewsWaiting, eval_time: 20m}
      - alertname: SafepointReviewsWaiting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, kind: proposal}
            exp_annotations:
              summary: "The oldest proposal review has waited 1h 10m 0s."
              runbook: docs/operations/runbook.md#safepointreviewswaiting

  - name: CommittedClaimsWrong
    interval: 1m
    input_series:
      - series: safepoint_review_decisions_total{kind="sample", outcome="approved"}
        values: 0+20x60
      - series: safepoint_review_decisions_total{kind="sample", outcome="overridden"}
        values: 0+1x20 40+20x40
      - series: safepoint_review_decisions_total{kind="claim", outcome="overridden"}
        values: 0+50x60
    alert_rule_test:
      - {alertname: SafepointCommittedClaimsWrong, eval_time: 20m}
      - alertname: SafepointCommittedClaimsWrong
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Reviewers override more than 10% of the committed claims that they sample."
              runbook: docs/operations/runbook.md#safepointcommittedclaimswrong

  - name: ErrorBudgetAlarm
    interval: 1m
    input_series:
      - series: safepoint_budget_alarms_total{cause="error_rose"}
        values: 0x10 1x90
      - series: safepoint_budget_alarms_total{cause="samples_overdue"}
        values: 0x100
    alert_rule_test:
      - {alertname: SafepointErrorBudgetAlarm, eval_time: 10m}
      - alertname: SafepointErrorBudgetAlarm
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, cause: error_rose}
            exp_annotations:
              summary: "An error budget has dropped its threshold (error_rose), and holds its field's claims."
              runbook: docs/operations/runbook.md#safepointerrorbudgetalarm
      - {alertname: SafepointErrorBudgetAlarm, eval_time: 80m}

  - name: ErrorBudgetStuck
    interval: 1m
    input_series:
      - series: safepoint_verdict_reasons_total{reason="needs_more_reviews"}
        values: 0+5x30
      - series: safepoint_verdict_reasons_total{reason="budget_unavailable"}
        values: 0x10 1+1x20
    alert_rule_test:
      - {alertname: SafepointErrorBudgetStuck, eval_time: 10m}
      - alertname: SafepointErrorBudgetStuck
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, reason: budget_unavailable}
            exp_annotations:
              summary: "The gate holds claims that it has no error budget for (budget_unavailable)."
              runbook: docs/operations/runbook.md#safepointerrorbudgetstuck

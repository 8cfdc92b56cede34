# promtool test rules docker/prometheus/alerts.test.yml
# Each alert must fire for the instance `bad`, and not for `good`.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="handhold", instance="bad"}', values: 0x40 }
      - { series: 'up{job="handhold", instance="good"}', values: 1x40 }
    alert_rule_test:
      - alertname: HandholdDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, job: handhold, severity: critical }
            exp_annotations:
              summary: Prometheus cannot reach the server.
  - interval: 1m
    input_series:
      - { series: 'handhold_healthy{instance="bad"}', values: 0x40 }
      - { series: 'handhold_healthy{instance="good"}', values: 1x40 }
    alert_rule_test:
      - alertname: HandholdUnhealthy
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations:
              summary: The model's worker is dead, stuck or failing. Read the log, and restart the server.
  - interval: 1m
    input_series:
      - { series: 'handhold_requests_total{route="/predict", status="200", instance="bad"}', values: 0+1000x40 }
      - { series: 'handhold_requests_total{route="/predict", status="200", instance="good"}', values: 0+1000x40 }
      - { series: 'handhold_requests_total{route="/predict", status="500", instance="bad"}', values: 0+20x40 }
      - { series: 'handhold_requests_total{route="/predict", status="500", instance="good"}', values: 0+5x40 }
    alert_rule_test:
      - alertname: HandholdErrors
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations:
              summary: Over 1% of predictions fail with 500. The log has each cause.
  - interval: 1m
    input_series:
      - { series: 'handhold_requests_total{route="/predict", status="200", instance="bad"}', values: 0+1000x40 }
      - { series: 'handhold_requests_total{route="/predict", status="200", instance="good"}', values: 0+1000x40 }
      - { series: 'handhold_dropped_total{reason="queue_full", instance="bad"}', values: 0+100x40 }
      - { series: 'handhold_dropped_total{reason="queue_full", instance="good"}', values: 0+10x40 }
    alert_rule_test:
      - alertname: HandholdOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: Over 5% of predictions get 429 or 504. Add a server.
  - interval: 1m
    input_series:
      - { series: 'handhold_request_seconds_bucket{route="/predict", le="1.0", instance="bad"}', values: 0+80x40 }
      - { series: 'handhold_request_seconds_bucket{route="/predict", le="1.0", instance="good"}', values: 0+99x40 }
      - { series: 'handhold_request_seconds_bucket{route="/predict", le="2.5", instance="bad"}', values: 0+100x40 }
      - { series: 'handhold_request_seconds_bucket{route="/predict", le="2.5", instance="good"}', values: 0+100x40 }
      - { series: 'handhold_request_seconds_bucket{route="/predict", le="+Inf", instance="bad"}', values: 0+100x40 }
      - { series: 'handhold_request_seconds_bucket{route="/predict", le="+Inf", instance="good"}', values: 0+100x40 }
    alert_rule_test:
      - alertname: HandholdSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: One prediction in twenty takes over a second. The dashboard shows in which stage.
  - interval: 1m
    input_series:
      - { series: 'handhold_hands_total{side="none", instance="bad"}', values: 0+10x40 }
      - { series: 'handhold_hands_total{side="none", instance="good"}', values: 0+10x40 }
      - { series: 'handhold_hands_total{side="left", instance="bad"}', values: 0x40 }
      - { series: 'handhold_hands_total{side="left", instance="good"}', values: 0+1x40 }
    alert_rule_test:
      - alertname: HandholdFindsNoHands
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, severity: info }
            exp_annotations:
              summary: Half an hour of images had no hand in them. Check the camera or the cropping.

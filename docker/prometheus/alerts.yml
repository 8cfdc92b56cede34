groups:
  - name: handhold
    rules:
      - alert: HandholdDown
        expr: up{job="handhold"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot reach the server.
      - alert: HandholdUnhealthy
        expr: handhold_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The model's worker is dead, stuck or failing. Read the log, and restart the server.
      - alert: HandholdErrors
        expr: >
          sum by (instance) (rate(handhold_requests_total{route="/predict", status="500"}[5m]))
          / sum by (instance) (rate(handhold_requests_total{route="/predict"}[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of predictions fail with 500. The log has each cause.
      - alert: HandholdOverloaded
        expr: >
          sum by (instance) (rate(handhold_dropped_total{reason=~"queue_full|deadline_exceeded"}[5m]))
          / sum by (instance) (rate(handhold_requests_total{route="/predict"}[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of predictions get 429 or 504. Add a server.
      - alert: HandholdSlow
        expr: >
          histogram_quantile(0.95,
          sum by (instance, le) (rate(handhold_request_seconds_bucket{route="/predict"}[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One prediction in twenty takes over a second. The dashboard shows in which stage.
      - alert: HandholdFindsNoHands
        expr: >
          sum by (instance) (increase(handhold_hands_total{side!="none"}[30m])) == 0
          and sum by (instance) (increase(handhold_hands_total[30m])) > 100
        labels: { severity: info }
        annotations:
          summary: Half an hour of images had no hand in them. Check the camera or the cropping.

apiVersion: 1
providers:
  - name: handhold
    type: file
    options:
      path: /etc/grafana/dashboards

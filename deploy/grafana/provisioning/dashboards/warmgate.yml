apiVersion: 1
providers:
  - name: warmgate
    type: file
    options:
      path: /var/lib/grafana/dashboards

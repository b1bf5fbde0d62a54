# Scrapes the gateways of compose.yaml. Scrape every gateway directly, never through a load balancer:
# each one reports its own share of the traffic.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: warmgate
    authorization:
      credentials: local-admin-key # the gateways' admin key; elsewhere, use credentials_file
    static_configs:
      - targets: ["gateway-1:8080", "gateway-2:8080"]

# docker compose up --build: the service on :8000, Prometheus on :9090 and Grafana on :3000, all on loopback.
name: handhold

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates; the default driver fills the disk

services:
  handhold:
    <<: *confined
    build: .
    ports: ["127.0.0.1:8000:8000"]
    environment:
      HANDHOLD_API_KEY: ${HANDHOLD_API_KEY:-}
      HANDHOLD_CORS_ORIGINS: ${HANDHOLD_CORS_ORIGINS:-}
      HANDHOLD_MODEL: ${HANDHOLD_MODEL:-compact}
    read_only: true
    tmpfs: [/tmp]
    volumes: [cache:/cache] # keeps the large model's backbone
    stop_grace_period: 60s # longer than a drain can take

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone who reaches the port may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/handhold.json
    volumes:
      - ./docker/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  cache:
  prometheus:

# Prometheus's rules for partywall. See docs/monitoring.md.
groups:
  - name: partywall
    rules:
      - alert: PartywallDown
        expr: up{job="partywall"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} can't be scraped"}

      - alert: PartywallStoreDown
        expr: partywall:store_up == 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} can't use its store, and refuses every request"}

      - alert: PartywallModelNotReady
        expr: partywall:model_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} takes no requests on {{ $labels.instance }}"}

      - alert: PartywallReplicaOut
        expr: partywall:replica_serving == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.url }} takes no requests for {{ $labels.model_name }}"}

      - alert: PartywallPromiseLost
        expr: max_over_time(partywall:promise_holds[1h]) - partywall:promise_holds > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.promise }} no longer holds for {{ $labels.model_name }}"}

      - alert: PartywallRequestsFailing
        expr: |
          sum by (model_name) (rate(partywall:request_failed_total[5m]))
            / sum by (model_name) (rate(partywall:request_failed_total[5m]) + rate(partywall:request_success_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} fail"}

      - alert: PartywallSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (rate(partywall:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in 20 to {{ $labels.model_name }} waits {{ $value | humanizeDuration }} to start"}

      - alert: PartywallBudgetLow
        expr: max by (tenant) (partywall:budget_used / partywall:budget_amount) >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its budget"}

      - alert: PartywallReloadFailed
        expr: partywall:config_reload_failed > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refused its config file, and may not restart with it"}

      - alert: PartywallRestartNeeded
        expr: partywall:config_needs_restart > 0
        for: 1h
        labels: {severity: info}
        annotations: {summary: "{{ $labels.instance }} has settings that wait for a restart"}

      # A counter first appears at 1, which `increase` would miss.
      - alert: PartywallAlertRaised
        expr: |
          partywall:alerts_total - (partywall:alerts_total offset 15m or partywall:alerts_total * 0) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.kind }} {{ $labels.tenant }} {{ $labels.model_name }}: see `partywall alerts`"}

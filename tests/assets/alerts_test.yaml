# For `promtool test rules`.
rule_files: [../../charts/control-plane/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: each alert fires after its time, also across a change of leader
    interval: 1m
    input_series:
      - {series: 'rayfleet_member_silent{member="east", instance="a"}', values: 1 stale}
      - {series: 'rayfleet_member_silent{member="east", instance="b"}', values: _ 1x70}
      - {series: 'rayfleet_member_silent{member="west", instance="b"}', values: 0x70}
      - {series: 'rayfleet_service_protected{fleet_service="ml/chat"}', values: 0x70}
      - {series: 'rayfleet_service_rollout_pending{fleet_service="ml/chat"}', values: 1x70}
      - {series: 'rayfleet_service_available{fleet_service="ml/chat"}', values: 0x70}
      - {series: 'rayfleet_service_launched{fleet_service="ml/chat"}', values: 0x40 1x30}
      - {series: 'rayfleet_certificate_expiry_timestamp_seconds{certificate="identity"}', values: 174000x70}
      - {series: rayfleet_leader, values: 1x50 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="RayfleetMemberSilent"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="RayfleetMemberSilent"}', value: 1}
          - {labels: '{alertname="RayfleetServiceUnprotected"}', value: 1}
          - {labels: '{alertname="RayfleetCertificateNearExpiry"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="RayfleetMemberSilent"}', value: 1}
          - {labels: '{alertname="RayfleetServiceUnprotected"}', value: 1}
          - {labels: '{alertname="RayfleetCertificateNearExpiry"}', value: 1}
          - {labels: '{alertname="RayfleetRolloutStalled"}', value: 1}
          - {labels: '{alertname="RayfleetServiceUnavailable"}', value: 1}
          - {labels: '{alertname="RayfleetNoLeader"}', value: 1}

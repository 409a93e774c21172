name: requests
profile: requests
vars:
  days: 7 # The number of days in the synthetic source table.
  month: 1 # The month that the synthetic customers belong to.
flags:
  send_anonymous_usage_stats: false

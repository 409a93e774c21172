requests:
  target: local
  outputs:
    local:
      type: duckdb
      path: requests.duckdb
      threads: 2
      config_options:
        autoinstall_known_extensions: false
      plugins:
        - module: duckclust.dbt
          config:
            persist: "{{ env_var('DUCKCLUST_PERSIST', 'false') }}"

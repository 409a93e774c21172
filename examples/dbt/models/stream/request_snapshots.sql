-- An update returns the whole next snapshot table. One key for all rows makes dbt replace the old rows with it.
{{ config(materialized='incremental', incremental_strategy='delete+insert', unique_key='stream') }}

SELECT 'requests' AS stream, *
{% if is_incremental() %}
FROM clustream_update('{{ ref("requests") }}', '{{ this }}', late := 'skip')
{% else %}
FROM clustream_fit('{{ ref("requests") }}', 'ts', ['latency', 'kilobytes'], tick := INTERVAL 1 HOUR, q := 20)
{% endif %}

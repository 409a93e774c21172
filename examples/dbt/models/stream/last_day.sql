{{ config(materialized='table') }}

SELECT * FROM clustream_horizon('{{ ref("request_snapshots") }}', INTERVAL 1 DAY)

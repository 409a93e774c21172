-- The model of each month, numbered like the latest earlier one. Running a month again replaces its rows.
{{ config(materialized='incremental', incremental_strategy='delete+insert', unique_key='month') }}

WITH refit AS (FROM kmeans_fit('{{ ref("customers") }}', ['age', 'spend']))
{% if is_incremental() %}
, previous AS (FROM {{ this }} WHERE month = (SELECT max(month) FROM {{ this }} WHERE month < {{ var('month') }}))
SELECT {{ var('month') }} AS month, * FROM cluster_align('{{ ref("customers") }}', 'refit', 'previous')
{% else %}
SELECT {{ var('month') }} AS month, * FROM refit
{% endif %}

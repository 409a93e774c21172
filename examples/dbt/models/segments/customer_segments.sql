-- The view holds this month's model as plain SQL, so any DuckDB client reads it without duckclust.
{{ config(materialized='view') }}

{% set models = ref('segment_models') %}
{% set query %}
WITH current_model AS (FROM {{ models }} WHERE month = {{ var('month') }}) FROM cluster_sql('current_model')
{% endset %}

{# dbt also renders a model to parse or compile it, when the table of models may not exist. #}
SELECT *, {{ run_query(query)[0][0] if execute and load_relation(models) else 'NULL' }} AS segment
FROM {{ ref('customers') }}

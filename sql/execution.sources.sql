-- Tells a stored table from a CTE of the same name, which the catalog cannot do.

-- A query whose type is BIGINT if _dc_name, for which _dc_is_base_table holds, refers to that table here. Only a table's
-- column binds by its schema's name; for a CTE, the reference falls back to an outer struct. It runs only if the optimizer is off.
CREATE MACRO _dc_render_table_probe(_dc_name) AS
CASE WHEN contains(_dc_name, '.') THEN 'SELECT 0::BIGINT' ELSE format(
    'SELECT (SELECT "{0}"."{1}".rowid FROM "{1}" LIMIT 0) FROM (SELECT struct_pack("{1}" := struct_pack(rowid := true)) AS "{0}")',
    replace(current_schema(), '"', '""'), replace(_dc_name, '"', '""')
) END;

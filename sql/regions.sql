-- Functions for models whose clusters are regions, which may overlap.

CREATE FUNCTION _dc_matches
RETURNS STRUCT(cluster INTEGER, cluster_distance DOUBLE, outlier_score DOUBLE, clusters INTEGER[]);

CREATE JOB cluster_regions AS 'models.regions.create_region_mapper';

-- Labels each row as cluster_predict does, and adds the list of all the regions that hold it.
-- Example: WITH m AS (FROM cactus_fit('orders')) FROM cluster_regions('orders', 'm')
CREATE MACRO cluster_regions(source SOURCE, model MODEL) AS TABLE
SELECT * EXCLUDE (_dc_added), _dc_added.*
FROM _dc_map(_dc_caller, 'cluster_regions', _dc_matches(_dc_token, _dc_to_arrow_types(_dc_source)), (FROM _dc_collect_model(_dc_caller)));

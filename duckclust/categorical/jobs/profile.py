"""The job behind `cluster_profile`. It validates the arguments; SQL computes the profile."""

from duckclust.categorical.jobs.formatting import is_basket_type
from duckclust.core import InputError
from duckclust.execution.call import Call, find_name
from duckclust.execution.protocol import Table
from duckclust.features.roles import is_feature_type
from duckclust.models.prediction import LABEL_COLUMNS


def select_profile_columns(call: Call) -> Table:
    call.get_integer("top")
    label_columns = [call.get_named_column("cluster_column"), *LABEL_COLUMNS]
    if call.is_set("columns"):
        columns = call.get_named_columns("columns")
        call.require_type(
            columns,
            lambda sql_type: is_feature_type(sql_type) or is_basket_type(sql_type),
            "a number, category or list",
        )
    elif not (columns := [name for name in call.filter_columns(is_feature_type) if not find_name(name, label_columns)]):
        raise InputError("the source has no numbers or categories besides its labels; select some, or name a list")
    return {"attr": columns}

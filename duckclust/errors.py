"""Error messages for readers who did not write the query."""


def format_error(error: Exception) -> str:
    """Returns the message of `error` on one line."""
    # DuckDB appends the query or a traceback after a blank line.
    message = " ".join(str(error).split("\n\n")[0].split())
    return message.replace("Python exception occurred while executing the UDF: InputError: ", "")

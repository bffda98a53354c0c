from support.postgres import dsn, postgres  # noqa: F401

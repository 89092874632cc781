from support.study import on_the_cpu_by_default  # noqa: F401

from frozen_heap import frozen_heap  # noqa: F401

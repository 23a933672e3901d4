from .precision import has_fast_products

__all__ = ["has_fast_products"]

//! Rates of the inner loop and of whole products.

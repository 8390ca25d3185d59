//! Downloads from Hugging Face.

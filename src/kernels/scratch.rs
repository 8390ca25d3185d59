//! Small buffers for the inside of parallel loops, where the workspace's lock would be contended.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;

use super::simd::CACHE_LINE;

thread_local! {
    static IDLE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A cache-aligned buffer that its thread keeps for reuse. Its initial content is unspecified.
pub struct Scratch<T = f32> {
    bytes: Vec<u8>,
    aligned: Range<usize>,
    element: PhantomData<T>,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        Self::with_len(len)
    }
}

impl<T: Pod> Scratch<T> {
    /// [`Scratch::new`] for any type of element.
    pub fn with_len(len: usize) -> Self {
        let size = len * size_of::<T>();
        let mut bytes = IDLE.with_borrow_mut(Vec::pop).unwrap_or_default();
        if bytes.len() < size + CACHE_LINE {
            bytes = vec![0; size + CACHE_LINE];
        }
        let start = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Self {
            bytes,
            aligned: start..start + size,
            element: PhantomData,
        }
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        IDLE.with_borrow_mut(|idle| idle.push(std::mem::take(&mut self.bytes)));
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes[self.aligned.clone()])
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes[self.aligned.clone()])
    }
}

//! Keeps the process alive when a mapped file can no longer be read.
//!
//! Touching a page of a file that was truncated, or whose disk has failed, raises SIGBUS. The
//! handler here puts zeros in the place of the whole map and notes that it did. The program then
//! finds the note at its next check, throws away what it computed since the last one, and can still
//! write a checkpoint.

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

/// A node of a list that is never freed, so that the handler can walk it without a lock.
struct WatchedRegion {
    start: usize,
    /// Length in bytes, or 0 once the map is gone.
    len: AtomicUsize,
    has_failed: AtomicBool,
    next: AtomicPtr<WatchedRegion>,
}

static REGIONS: AtomicPtr<WatchedRegion> = AtomicPtr::new(null_mut());
/// The handler that was there before ours, which reports stack overflows.
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Watches one map. It must be dropped before the map is.
pub struct ReadGuard(&'static WatchedRegion);

impl ReadGuard {
    pub fn new(map: &memmap2::Mmap) -> Self {
        EARLIER_ACTION.get_or_init(install_handler);
        let region: &WatchedRegion = Box::leak(Box::new(WatchedRegion {
            start: map.as_ptr().addr(),
            len: map.len().into(),
            has_failed: false.into(),
            next: AtomicPtr::default(),
        }));
        let push = |first| {
            region.next.store(first, SeqCst);
            Some(ptr::from_ref(region).cast_mut())
        };
        // This cannot fail, since `push` always returns `Some`.
        let _ = REGIONS.fetch_update(SeqCst, SeqCst, push);
        Self(region)
    }

    pub fn has_failed(&self) -> bool {
        self.0.has_failed.load(SeqCst)
    }
}

impl Drop for ReadGuard {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, with an empty mask, and the handler has the
    // signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let mut earlier = action;
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

fn region_at(address: usize) -> Option<&'static WatchedRegion> {
    let mut link = &REGIONS;
    // SAFETY: every pointer in the list is null or comes from a leaked box.
    while let Some(region) = unsafe { link.load(SeqCst).as_ref() } {
        if address.wrapping_sub(region.start) < region.len.load(SeqCst) {
            return Some(region);
        }
        link = &region.next;
    }
    None
}

/// When this returns, the read that failed is tried again. It takes no lock and allocates nothing.
extern "C" fn on_bus_error(signal: c_int, details: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the system passes valid details to a handler that was installed with `SA_SIGINFO`.
    let address = unsafe { (*details).si_addr() }.addr();
    if let Some(region) = region_at(address) {
        region.has_failed.store(true, SeqCst);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
        let start = ptr::without_provenance_mut(region.start);
        let len = region.len.load(SeqCst);
        // SAFETY: the range is exactly a live read-only map of ours, since a thread is reading it.
        // Its readers accept any bytes, and its owner unmaps the same range later.
        let zeros = unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) };
        if zeros != libc::MAP_FAILED {
            return;
        }
    }
    // SAFETY: this restores an action that the system gave us, which then meets the same fault.
    unsafe {
        if let Some(earlier) = EARLIER_ACTION.get() {
            libc::sigaction(signal, earlier, null_mut());
        }
    }
}

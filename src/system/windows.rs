//! Windows. `unix.rs` says what each item is for.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::windows::io::AsHandle;
use std::path::{Component, Path, Prefix};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use memmap2::{Mmap, MmapMut};
use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::Memory::{
    PrefetchVirtualMemory, VirtualUnlock, WIN32_MEMORY_RANGE_ENTRY,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;
use windows_sys::core::BOOL;

use super::{Reading, request_stop};

/// The PowerShell that comes with Windows has no `&&`.
pub const THEN: &str = "; ";

/// The Unix signals that mean the same, so that the exit codes agree.
const HANG_UP: i32 = 1;
const INTERRUPT: i32 = 2;

/// Windows does not let a mapped file be truncated. A disk that fails under one ends the process.
pub struct ReadGuard;

impl ReadGuard {
    pub fn new(_: &Mmap) -> Self {
        Self
    }

    pub fn has_failed(&self) -> bool {
        false
    }
}

/// Unlocking pages that are not locked takes them out of the working set, and reports an error that means nothing.
///
/// # Safety
///
/// `pages` must lie in a live map.
pub unsafe fn release_pages(pages: *const [u8]) {
    // SAFETY: the caller vouches for the range, and the call changes no content.
    unsafe { VirtualUnlock(pages.cast(), pages.len()) };
}

/// Windows reads only a few pages around a fault, so no other advice is needed.
pub fn advise(map: &Mmap, range: Range<usize>, reading: Reading) {
    if let Reading::Now = reading {
        prefetch(map, range);
    }
}

/// The pages do not enter the working set until they are touched.
pub fn prefetch(map: &Mmap, range: Range<usize>) {
    let bytes = &map[range];
    let entry = WIN32_MEMORY_RANGE_ENTRY {
        VirtualAddress: bytes.as_ptr().cast_mut().cast(),
        NumberOfBytes: bytes.len(),
    };
    // SAFETY: the one entry describes a live range of this process, and the call changes no content.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &entry, 0) };
}

/// Large pages need a privilege that users do not have.
pub fn prefer_huge_pages(_: &MmapMut) {}

/// Stable Rust gives no file's index here. A file that takes another's name can inherit its time of creation, and is then
/// taken for a changed one.
pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.created().ok() == other.created().ok()
}

/// `NUL`, `CON` and named pipes resolve to `\\.\NAME`.
pub fn is_device(path: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or_default();
    let Some(Component::Prefix(prefix)) = path.components().next() else {
        return false;
    };
    matches!(prefix.kind(), Prefix::DeviceNS(name) if !name.as_encoded_bytes().ends_with(b":"))
}

/// No path names a standard stream here, and a file that the shell has opened for one cannot be opened again.
pub fn duplicate(_: impl AsHandle) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Symbolic links need a privilege that most users do not have.
pub fn symlink(_target: &str, _path: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Virus scanners and the search indexer hold a new file for a moment, so a refusal is tried again for ten seconds.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let is_held = |error: &io::Error| {
        let code = error.raw_os_error().map(|code| code as u32);
        matches!(code, Some(ERROR_ACCESS_DENIED | ERROR_SHARING_VIOLATION))
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(10))
        .with_max_times(10);
    (|| std::fs::rename(from, to))
        .retry(pauses)
        .when(is_held)
        .call()
}

pub fn catch_stop_requests() -> io::Result<()> {
    // A second call would wait for the lock that a running handler holds.
    static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
    if IS_CAUGHT.swap(true, SeqCst) {
        return Ok(());
    }
    // SAFETY: the handler has the signature that is asked for, and lives as long as the process.
    match unsafe { SetConsoleCtrlHandler(Some(on_console_event), true.into()) } {
        0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// It runs on a thread of its own.
extern "system" fn on_console_event(event: u32) -> BOOL {
    if matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT) {
        request_stop(INTERRUPT);
        return true.into();
    }
    request_stop(HANG_UP);
    // After a closed console, Windows ends the process as soon as this returns, or else after five seconds.
    loop {
        std::thread::park();
    }
}

pub fn signal_name(signal: i32) -> &'static str {
    match signal {
        HANG_UP => "the closing of the console",
        _ => "Ctrl-C",
    }
}

//! Linux and macOS.

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use memmap2::{Advice, Mmap, MmapMut};
use signal_hook::consts::signal::*;

use super::{Reading, request_stop};

/// What stands between two printed commands.
pub const THEN: &str = " && ";

/// Takes pages out of this process's resident set. They may stay in the page cache. A failure only leaves them resident.
///
/// # Safety
///
/// `pages` must start on a page and lie in a live map that is shared with a file. A released page then comes back with
/// the same content, also under a live borrow.
pub unsafe fn release_pages(pages: *const [u8]) {
    // SAFETY: the caller vouches for the range.
    unsafe { libc::madvise(pages.cast_mut().cast(), pages.len(), libc::MADV_DONTNEED) };
}

/// Errors are ignored, since advice is only a hint.
pub fn advise(map: &Mmap, range: Range<usize>, reading: Reading) {
    let advice = match reading {
        #[cfg(target_os = "linux")]
        Reading::Whole => Advice::HugePage,
        #[cfg(not(target_os = "linux"))]
        Reading::Whole => return,
        Reading::Scattered => Advice::Random,
        Reading::Now => Advice::WillNeed,
    };
    let _ = map.advise_range(advice, range.start, range.len());
}

/// Starts reading one large page of the file into the page cache.
pub fn prefetch(map: &Mmap, page: Range<usize>) {
    /// Linux caps one request at its read-ahead size, which can be this small.
    const REQUEST: usize = 128 << 10;
    #[cfg(target_os = "linux")]
    {
        // Only a page fault reads a large page; `WillNeed` alone would read small ones.
        let _ = map.advise_range(Advice::PopulateRead, page.start, 1);
        // SAFETY: the range starts on a page of a shared map of a file.
        unsafe { release_pages(&map[page.clone()]) };
    }
    for start in page.clone().step_by(REQUEST) {
        advise(map, start..page.end.min(start + REQUEST), Reading::Now);
    }
}

/// Huge pages save page faults and TLB misses, but a refusal does no harm.
pub fn prefer_huge_pages(_map: &MmapMut) {
    #[cfg(target_os = "linux")]
    let _ = _map.advise(Advice::HugePage);
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Whether it is a terminal, `/dev/null` or the like, where nothing is kept and so nothing can be spoilt.
pub fn is_device(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|status| status.file_type().is_char_device())
}

/// A second descriptor of a standard stream, with the same position.
pub fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

pub fn symlink(target: &str, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)
}

/// A terminal sends SIGHUP and SIGQUIT. Schedulers warn of a limit with SIGUSR1, SIGUSR2 or SIGXCPU, and SIGALRM ends a job
/// that has set a timer on itself. Any of these that the parent has us ignore, as `nohup` does, stays ignored.
pub fn catch_stop_requests() -> io::Result<()> {
    let others = [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM];
    let others = others.into_iter().filter(|&signal| !is_ignored(signal));
    for signal in [SIGINT, SIGTERM].into_iter().chain(others) {
        // SAFETY: the action only stores atomics.
        unsafe { signal_hook::low_level::register(signal, move || request_stop(signal)) }?;
    }
    Ok(())
}

pub fn signal_name(signal: i32) -> &'static str {
    signal_hook::low_level::signal_name(signal).unwrap_or("a signal")
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    match mask {
        Some(mask) => mask >> (signal - 1) & 1 == 1,
        // Only Linux tells. Elsewhere a terminal on stdout rules out `nohup`, which would have
        // redirected it.
        None => signal == SIGHUP && !io::stdout().is_terminal(),
    }
}

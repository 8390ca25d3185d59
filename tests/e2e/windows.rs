//! What the program does itself on Windows, and the shell or the system does elsewhere.

use crate::harness::{Folder, JOB};
use crate::support::tiny::Tiny;

#[test]
fn a_glob_names_its_files_and_all_shards_stand_for_one_model() {
    let folder = Folder::new("llama");
    Tiny::new("llama")
        .build()
        .write_split(&folder.path("split"), 8);
    let found = folder.imatrix("-m split-*.gguf -f t?xt.txt -c 64");
    assert!(found == folder.imatrix(JOB));
}

#[test]
fn the_null_device_takes_any_output() {
    let folder = Folder::new("llama");
    folder.job("-lsim -o NUL --report NUL");
    assert_eq!(folder.files(), ["model.gguf", "text.txt"]);
}

#[test]
fn an_output_that_is_held_for_a_moment_is_still_replaced() {
    use std::os::windows::fs::OpenOptionsExt;
    use windows_sys::Win32::Storage::FileSystem::{FILE_SHARE_READ, FILE_SHARE_WRITE};
    let folder = Folder::new("llama");
    let path = folder.path("text.txt");
    let mut options = std::fs::File::options();
    let held = options
        .read(true)
        .share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE)
        .open(&path)
        .unwrap();
    std::thread::spawn(|| {
        std::thread::sleep(std::time::Duration::from_millis(500));
        drop(held);
    });
    lim_imatrix::atomic::replace(&path, |out| Ok(out.write_all(b"new")?)).unwrap();
    assert_eq!(folder.read("text.txt"), b"new");
}

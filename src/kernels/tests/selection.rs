//! The choice of a kernel, its check, and the instruction set that follows from it.

use super::support::kernels;
use crate::kernels::Kernel;
use crate::kernels::tile::plain::PORTABLE;

#[test]
fn the_start_up_check_passes_good_kernels_and_fails_wrong_ones() {
    for kernel in kernels() {
        kernel.self_check().unwrap();
    }
    for broken in PORTABLE.broken_copies() {
        let message = broken.self_check().unwrap_err().to_string();
        assert!(message.starts_with("kernel portable gives wrong results on this CPU"));
    }
}

#[test]
fn an_unknown_name_lists_the_choices() {
    for outcome in [Kernel::named(Some("mmx")), Kernel::select(Some("mmx"))] {
        assert!(outcome.unwrap_err().to_string().ends_with("portable"));
    }
}

#[test]
fn a_lookup_gives_the_named_kernel_or_the_fastest() {
    let available = Kernel::available();
    assert_eq!(Kernel::named(None).unwrap().name(), available[0].name());
    for name in available.into_iter().map(Kernel::name) {
        assert_eq!(Kernel::named(Some(name)).unwrap().name(), name);
    }
}

/// Other targets have only one instruction set.
#[cfg(target_arch = "x86_64")]
mod instruction_set {
    use std::process::Command;

    use crate::kernels::Kernel;
    use crate::kernels::simd::{LAST_COPY, vectorized};

    /// The variable that names the kernel for a child process to select.
    const CHILD_KERNEL: &str = "LIM_TEST_SELECTED_KERNEL";

    fn copy_that_runs() -> &'static str {
        vectorized(|| LAST_COPY.get())
    }

    fn expected_copy(kernel: &str) -> &'static str {
        match kernel {
            "avx512-vnni" | "avx512" => "avx512",
            "avx-vnni" | "avx2" => "avx2",
            _ => "baseline",
        }
    }

    fn select_and_watch(name: &str) {
        // Neither a lookup nor a check may change the default, which is the widest set.
        Kernel::named(Some(name)).unwrap().self_check().unwrap();
        assert_eq!(
            copy_that_runs(),
            expected_copy(Kernel::available()[0].name())
        );

        Kernel::select(Some(name)).unwrap();
        assert_eq!(copy_that_runs(), expected_copy(name));
        let on_another_thread = std::thread::spawn(copy_that_runs).join().unwrap();
        assert_eq!(on_another_thread, expected_copy(name));
    }

    /// The choice holds for a whole process, so the test runs itself in a new one for each kernel.
    #[test]
    fn follows_the_selected_kernel() {
        if let Ok(name) = std::env::var(CHILD_KERNEL) {
            return select_and_watch(&name);
        }
        let (_, module) = module_path!().split_once("::").unwrap();
        for kernel in Kernel::available() {
            let output = Command::new(std::env::current_exe().unwrap())
                .args(["--exact", &format!("{module}::follows_the_selected_kernel")])
                .env(CHILD_KERNEL, kernel.name())
                .output()
                .unwrap();
            let said = String::from_utf8_lossy(&output.stdout);
            assert!(said.contains("ok. 1 passed"), "{}: {said}", kernel.name());
        }
    }
}

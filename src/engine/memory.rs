//! How much memory this process has and may take.

use std::fs;
use std::path::Path;

/// Assumed where the system does not tell.
const UNKNOWN_AVAILABLE: usize = 4 << 30;
const UNKNOWN_RESIDENT: usize = 96 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// For this process and the page cache together, within the limits of its container and its Slurm job.
    pub available: usize,
    pub resident: usize,
    pub peak_resident: usize,
}

impl Memory {
    pub fn measure() -> Self {
        Self::read(Path::new("/"), &|name| std::env::var(name).ok())
    }

    fn read(root: &Path, variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let text = |name: &str| fs::read_to_string(root.join(name)).unwrap_or_default();
        let status = text("proc/self/status");
        let resident = field(&status, "VmRSS:").map_or(UNKNOWN_RESIDENT, |kib| kib << 10);
        let system =
            field(&text("proc/meminfo"), "MemAvailable:").map(|kib| (kib << 10) + resident);
        let system = system.or_else(bsd_available).unwrap_or(UNKNOWN_AVAILABLE);
        let container = container_room(&root.join("sys/fs/cgroup"), &text("proc/self/cgroup"));
        let limits = [
            container.map(|room| room.saturating_add(resident)),
            slurm_grant(variable),
        ];
        Self {
            available: limits.into_iter().flatten().fold(system, usize::min),
            resident,
            peak_resident: field(&status, "VmHWM:").map_or(resident, |kib| kib << 10),
        }
    }
}

/// The number after `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(name)).then(|| words.next()?.parse().ok())?)
}

/// The least room in this process's control group and those above it, in either version of them.
fn container_room(mount: &Path, groups: &str) -> Option<usize> {
    let mut rooms = vec![];
    for line in groups.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let (base, limits, used): (_, &[&str], _) = match controllers {
            "" => (mount.to_owned(), &["memory.max", "memory.high"], "anon"),
            _ if controllers.split(',').any(|name| name == "memory") => (
                mount.join("memory"),
                &["memory.limit_in_bytes"],
                "total_rss",
            ),
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let text =
                |name: &str| fs::read_to_string(base.join(group).join(name)).unwrap_or_default();
            let used = field(&text("memory.stat"), used).unwrap_or(0);
            let limits = limits
                .iter()
                .filter_map(|name| text(name).trim().parse::<usize>().ok());
            rooms.extend(limits.map(|limit| limit.saturating_sub(used)));
        }
    }
    rooms.into_iter().min()
}

/// What Slurm has granted, in bytes. Many clusters set no control group, and kill a job that they see above this.
fn slurm_grant(variable: &dyn Fn(&str) -> Option<String>) -> Option<usize> {
    // A grant of 0 is all of the node's memory.
    let number = |name: &str| {
        variable(name)?
            .trim()
            .parse::<usize>()
            .ok()
            .filter(|&number| number > 0)
    };
    let cpus = number("SLURM_CPUS_PER_TASK").or_else(|| number("SLURM_CPUS_ON_NODE"));
    let grants = [
        ("SLURM_MEM_PER_NODE", None),
        ("SLURM_MEM_PER_CPU", cpus),
        ("SLURM_MEM_PER_GPU", number("SLURM_GPUS_ON_NODE")),
    ];
    let mib = grants
        .into_iter()
        .filter_map(|(name, times)| Some(number(name)?.saturating_mul(times.unwrap_or(1))));
    Some(mib.min()?.saturating_mul(1 << 20))
}

/// macOS and the BSDs tell only the total, of which two thirds are taken to be available.
fn bsd_available() -> Option<usize> {
    let key = if cfg!(target_os = "macos") {
        "hw.memsize"
    } else {
        "hw.physmem"
    };
    let output = std::process::Command::new("sysctl")
        .args(["-n", key])
        .output()
        .ok()?;
    Some(
        String::from_utf8_lossy(&output.stdout)
            .trim()
            .parse::<usize>()
            .ok()?
            / 3
            * 2,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_mib(files: &[(&str, &str)]) -> usize {
        available_mib_with(files, &[])
    }

    fn available_mib_with(files: &[(&str, &str)], variables: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        let system = [
            ("proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 8388608 kB\n"),
            ("proc/self/status", "VmRSS:\t1024 kB"),
        ];
        for (name, text) in system.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let variable = |name: &str| {
            Some(
                variables
                    .iter()
                    .find(|(known, _)| *known == name)?
                    .1
                    .to_owned(),
            )
        };
        Memory::read(root.path(), &variable).available >> 20
    }

    #[test]
    fn slurms_grant_counts_without_a_control_group() {
        let granted = |variables: &[(&str, &str)]| available_mib_with(&[], variables);
        assert_eq!(granted(&[("SLURM_MEM_PER_NODE", "2000")]), 2000);
        assert_eq!(
            granted(&[("SLURM_MEM_PER_CPU", "500"), ("SLURM_CPUS_ON_NODE", "6")]),
            3000
        );
        assert_eq!(
            granted(&[
                ("SLURM_MEM_PER_CPU", "500"),
                ("SLURM_CPUS_ON_NODE", "6"),
                ("SLURM_CPUS_PER_TASK", "2")
            ]),
            1000
        );
        assert_eq!(
            granted(&[("SLURM_MEM_PER_GPU", "700"), ("SLURM_GPUS_ON_NODE", "2")]),
            1400
        );
        for all_or_more in ["0", "", "999999", "18446744073709551615"] {
            assert_eq!(granted(&[("SLURM_MEM_PER_NODE", all_or_more)]), 8193);
        }
    }

    #[test]
    fn the_tightest_limit_counts() {
        assert_eq!(available_mib(&[]), 8193);
        let nested = [
            ("proc/self/cgroup", "0::/slurm/job\n"),
            ("sys/fs/cgroup/slurm/job/memory.max", "max\n"),
            ("sys/fs/cgroup/slurm/memory.max", "1073741824\n"),
            (
                "sys/fs/cgroup/slurm/memory.stat",
                "anon_thp 7\nanon 25165824\n",
            ),
        ];
        assert_eq!(available_mib(&nested), 1001);
        // A container sees its own group at the root of the mount, whatever the path says.
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n"),
        ];
        assert_eq!(available_mib(&first_version), 513);
    }
}

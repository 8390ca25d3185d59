//! How much memory this process has and may take.

use std::path::Path;
use std::{env, fs};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::placement::{Nodes, read_number};

/// All amounts are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The room for this process and the page cache together, within the limits of its
    /// container, its memory nodes and its Slurm job.
    pub available: usize,
    pub resident: usize,
    pub peak_resident: usize,
}

impl Memory {
    pub fn measure() -> Self {
        let mut system = System::new();
        system.refresh_memory();
        let resident = own_resident(&mut system).unwrap_or(0);
        // On macOS, `available_memory` would count what other programs hold as available too.
        let unused = system.total_memory().saturating_sub(system.used_memory());
        let unlimited = Self {
            available: (unused as usize).saturating_add(resident),
            resident,
            peak_resident: own_peak_resident().unwrap_or(0).max(resident),
        };
        unlimited.within_limits(Path::new("/"), &|name| env::var(name).ok())
    }

    /// Lowers what is available to what the control groups and nodes under `root` and Slurm's variables allow.
    fn within_limits(mut self, root: &Path, variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let rooms = [
            control_group_room(root),
            Nodes::under(root).room_where_bound(),
        ];
        for room in rooms.into_iter().flatten() {
            self.available = self.available.min(room.saturating_add(self.resident));
        }
        // The tasks of a step start together, so each still sees the others' memory as free.
        let tasks = slurm_tasks_on_node(variable).unwrap_or(1);
        self.available /= tasks;
        if let Some(grant) = slurm_grant(variable, tasks) {
            self.available = self.available.min(grant);
        }
        self
    }
}

fn own_resident(system: &mut System) -> Option<usize> {
    let pid = sysinfo::get_current_pid().ok()?;
    let memory_only = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory_only);
    Some(system.process(pid)?.memory() as usize)
}

/// `sysinfo` does not report the peak, so it is known on Linux only.
fn own_peak_resident() -> Option<usize> {
    let kib = read_number(Path::new("/proc/self/status"), "VmHWM:")?;
    Some(kib << 10)
}

/// The two versions of control groups keep the same figures under different names.
struct ControlGroupFiles {
    mount: &'static str,
    limits: &'static [&'static str],
    /// The fields of `memory.stat` for programs' own memory and for tmpfs. The rest of the page cache
    /// gives way when memory is short.
    used: [&'static str; 2],
}

const CONTROL_GROUPS_V1: ControlGroupFiles = ControlGroupFiles {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    used: ["total_rss", "total_shmem"],
};
const CONTROL_GROUPS_V2: ControlGroupFiles = ControlGroupFiles {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    used: ["anon", "shmem"],
};

/// Finds the least room in this process's control group and those above it. Slurm and systemd set
/// their limits on nested groups, and `sysinfo` reads only the group at the root of the mount.
fn control_group_room(root: &Path) -> Option<usize> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let mut rooms = vec![];
    for line in memberships.lines() {
        // A line is `ID:CONTROLLERS:PATH`, and the second version names no controllers.
        let fields: Vec<_> = line.splitn(3, ':').collect();
        let [_, controllers, path] = fields[..] else {
            continue;
        };
        let files = if controllers.is_empty() {
            CONTROL_GROUPS_V2
        } else if controllers.split(',').any(|name| name == "memory") {
            CONTROL_GROUPS_V1
        } else {
            continue;
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let folder = root.join(files.mount).join(group);
            let read = |field| read_number(&folder.join("memory.stat"), field);
            let used = files.used.into_iter().filter_map(read).sum();
            for name in files.limits {
                // A group without a limit has the word `max` there, or no such file.
                let text = fs::read_to_string(folder.join(name)).unwrap_or_default();
                if let Ok(limit) = text.trim().parse::<usize>() {
                    rooms.push(limit.saturating_sub(used));
                }
            }
        }
    }
    rooms.into_iter().min()
}

/// Counts the tasks that `srun` has started on this node. In its list, `2(x3),1` stands for 2, 2, 2, 1.
fn slurm_tasks_on_node(variable: &dyn Fn(&str) -> Option<String>) -> Option<usize> {
    let mut node: usize = variable("SLURM_NODEID")?.parse().ok()?;
    for item in variable("SLURM_STEP_TASKS_PER_NODE")?.split(',') {
        let (tasks, nodes) = item.split_once("(x").unwrap_or((item, "1"));
        let nodes = nodes.trim_end_matches(')').parse().ok()?;
        if node < nodes {
            return tasks.parse().ok().filter(|&tasks| tasks > 0);
        }
        node -= nodes;
    }
    None
}

/// Finds the bytes that Slurm has granted to each of the node's `tasks`. Many clusters set no control
/// group, and kill a job that they see above its grant.
fn slurm_grant(variable: &dyn Fn(&str) -> Option<String>, tasks: usize) -> Option<usize> {
    let number = |name: &str| match variable(name)?.trim().parse::<usize>() {
        // A grant of 0 is all of the node's memory.
        Ok(0) | Err(_) => None,
        Ok(number) => Some(number),
    };
    let cpus = number("SLURM_CPUS_PER_TASK")
        .map(|cpus| cpus.saturating_mul(tasks))
        .or_else(|| number("SLURM_CPUS_ON_NODE"));
    let gpus = number("SLURM_GPUS_ON_NODE");
    let mut grants = vec![];
    for (name, count) in [
        ("SLURM_MEM_PER_NODE", 1),
        ("SLURM_MEM_PER_CPU", cpus.unwrap_or(tasks)),
        ("SLURM_MEM_PER_GPU", gpus.unwrap_or(1)),
    ] {
        if let Some(mib) = number(name) {
            grants.push(mib.saturating_mul(count).saturating_mul(1 << 20) / tasks);
        }
    }
    grants.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::super::placement::root_with;
    use super::*;

    fn available_mib(files: &[(&str, &str)]) -> usize {
        available_mib_with(files, &[])
    }

    fn available_mib_with(files: &[(&str, &str)], variables: &[(&str, &str)]) -> usize {
        let root = root_with(files);
        let variable = |name: &str| {
            let (_, value) = variables.iter().find(|(known, _)| *known == name)?;
            Some(value.to_string())
        };
        let unlimited = Memory {
            available: 8193 << 20,
            resident: 1 << 20,
            peak_resident: 1 << 20,
        };
        unlimited.within_limits(root.path(), &variable).available >> 20
    }

    #[test]
    fn memory_that_is_in_use_is_measured() {
        const HELD: usize = 64 << 20;
        let held = std::hint::black_box(vec![1u8; HELD]);
        let memory = Memory::measure();
        assert!(memory.resident >= HELD, "{memory:?}");
        assert!(memory.available > memory.resident, "{memory:?}");
        drop(held);
        if cfg!(target_os = "linux") {
            assert!(Memory::measure().peak_resident >= HELD);
        }
    }

    /// Other tests allocate meanwhile, so the file is far larger than what they take.
    #[cfg(not(target_os = "macos"))]
    #[test]
    fn released_pages_are_no_longer_resident() {
        const LEN: usize = 512 << 20;
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(LEN as u64).unwrap();
        let mapping = crate::gguf::Mapping::open(file.path()).unwrap();
        std::hint::black_box(mapping.bytes().iter().step_by(4096).max());
        let before = Memory::measure().resident;
        mapping.release();
        assert!(Memory::measure().resident + LEN / 2 < before);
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
    fn the_tasks_on_a_node_share_its_memory() {
        let on_node = |node, grant: &[(&str, &str)]| {
            let step = [
                ("SLURM_STEP_TASKS_PER_NODE", "4(x2),2,1"),
                ("SLURM_NODEID", node),
            ];
            available_mib_with(&[], &[&step, grant].concat())
        };
        let of_node = [("SLURM_MEM_PER_NODE", "2000")];
        assert_eq!(
            ["0", "1", "2", "3"].map(|node| on_node(node, &of_node)),
            [500, 500, 1000, 2000]
        );
        let by_cpu = |cpus| on_node("0", &[("SLURM_MEM_PER_CPU", "100"), (cpus, "8")]);
        assert_eq!(by_cpu("SLURM_CPUS_ON_NODE"), 200);
        assert_eq!(by_cpu("SLURM_CPUS_PER_TASK"), 800);
        assert_eq!(on_node("2", &[]), 4096);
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
                "anon_thp 7\nanon 25165824\nshmem 104857600\n",
            ),
        ];
        assert_eq!(available_mib(&nested), 901);
        // A container sees its own group at the root of the mount, whatever the path says.
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n"),
        ];
        assert_eq!(available_mib(&first_version), 513);
    }
}

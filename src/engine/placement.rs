//! The CPUs and memory nodes that `numactl`, a container or a scheduler has given this process.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

/// Counts the CPUs. The standard library knows of affinity and control groups, but many clusters
/// set neither.
pub fn allowed_cpus() -> usize {
    let of_system = thread::available_parallelism().map_or(1, NonZero::get);
    let granted = env::var("SLURM_CPUS_PER_TASK").ok();
    let granted = granted.and_then(|cpus| cpus.trim().parse::<NonZero<usize>>().ok());
    granted.map_or(of_system, |cpus| of_system.min(cpus.get()))
}

/// The memory nodes that Linux shows under a root folder. Other systems show none.
pub struct Nodes<'a> {
    root: &'a Path,
    online: BTreeSet<usize>,
}

impl<'a> Nodes<'a> {
    pub fn under(root: &'a Path) -> Self {
        let online = fs::read_to_string(root.join("sys/devices/system/node/online"));
        Self {
            root,
            online: parse_list(&online.unwrap_or_default()),
        }
    }

    /// Lists the nodes that have some of this process's CPUs.
    pub fn with_own_cpus(&self) -> Vec<usize> {
        let own = self.list_in_status("Cpus_allowed_list:");
        let has_some = |&node: &usize| {
            let cpus = fs::read_to_string(self.folder_of(node).join("cpulist"));
            !parse_list(&cpus.unwrap_or_default()).is_disjoint(&own)
        };
        self.online.iter().copied().filter(has_some).collect()
    }

    /// If the process is bound to only some nodes, gives the bytes that are free or cached on those.
    pub(super) fn room_where_bound(&self) -> Option<usize> {
        let mut allowed = self.list_in_status("Mems_allowed_list:");
        if let Some(bound) = self.bound_by_policy() {
            allowed.retain(|node| bound.contains(node));
        }
        if allowed.is_empty() || allowed.is_superset(&self.online) {
            return None;
        }
        let mut kib = 0;
        for node in allowed {
            let file = self.folder_of(node).join("meminfo");
            for field in ["MemFree:", "Active(file):", "Inactive(file):"] {
                kib += read_number(&file, field)?;
            }
        }
        Some(kib << 10)
    }

    /// Each mapping's line has the policy second, such as `bind:0-1` or `bind=static:0`.
    fn bound_by_policy(&self) -> Option<BTreeSet<usize>> {
        let mappings = fs::read_to_string(self.root.join("proc/self/numa_maps")).ok()?;
        let (policy, nodes) = mappings.split_whitespace().nth(1)?.split_once(':')?;
        policy.starts_with("bind").then(|| parse_list(nodes))
    }

    fn list_in_status(&self, name: &str) -> BTreeSet<usize> {
        let list = read_field(&self.root.join("proc/self/status"), name);
        parse_list(&list.unwrap_or_default())
    }

    fn folder_of(&self, node: usize) -> PathBuf {
        self.root
            .join(format!("sys/devices/system/node/node{node}"))
    }
}

/// Reads a list such as `0-3,8`.
fn parse_list(list: &str) -> BTreeSet<usize> {
    let range_of = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim()
        .split(',')
        .filter_map(range_of)
        .flatten()
        .collect()
}

/// Reads the word that follows the word `name` in a file under `/proc` or `/sys`.
fn read_field(file: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut from_name = text.split_whitespace().skip_while(|&word| word != name);
    from_name.nth(1).map(str::to_owned)
}

pub fn read_number(file: &Path, name: &str) -> Option<usize> {
    read_field(file, name)?.parse().ok()
}

/// Makes a folder that stands for the root of a system with these files.
#[cfg(test)]
pub fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the nodes of the CPUs, and the room in MiB, on a machine with two nodes.
    fn placed(cpus: &str, nodes: &str, policy: &str) -> (Vec<usize>, Option<usize>) {
        let status = format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{nodes}\n");
        let memory = "Node 1 MemTotal: 9000000 kB\nNode 1 MemFree: 1024 kB\nNode 1 Active: 99 kB\n\
                      Node 1 Active(file): 2048 kB\nNode 1 Inactive(file): 4096 kB\n";
        let root = root_with(&[
            ("proc/self/status", &status),
            ("proc/self/numa_maps", &format!("55d0 {policy} file=/x\n")),
            ("sys/devices/system/node/online", "0-1\n"),
            ("sys/devices/system/node/node0/cpulist", "0-31,64-95\n"),
            ("sys/devices/system/node/node1/cpulist", "32-63,96-127\n"),
            ("sys/devices/system/node/node1/meminfo", memory),
        ]);
        let nodes = Nodes::under(root.path());
        let room = nodes.room_where_bound();
        (nodes.with_own_cpus(), room.map(|bytes| bytes >> 20))
    }

    #[test]
    fn a_binding_by_policy_or_by_cpu_set_limits_the_memory() {
        assert_eq!(placed("0-127", "0-1", "default"), (vec![0, 1], None));
        assert_eq!(placed("5,96", "0-1", "interleave:1"), (vec![0, 1], None));
        assert_eq!(placed("64-95", "0-1", "bind:0-1"), (vec![0], None));
        assert_eq!(placed("32-63", "0-1", "bind=static:1"), (vec![1], Some(7)));
        assert_eq!(placed("127", "1", "default"), (vec![1], Some(7)));
    }

    #[test]
    fn a_system_without_these_files_has_no_limits() {
        let root = root_with(&[]);
        let nodes = Nodes::under(root.path());
        assert!(nodes.with_own_cpus().is_empty() && nodes.room_where_bound().is_none());
    }
}

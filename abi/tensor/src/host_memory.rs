//! What Linux says of memory: how much a process holds, and how much more it could.

use std::fs;
use std::path::Path;

/// A process's memory at one moment. A figure that Linux does not give is 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessMemory {
    /// `VmRSS`
    pub resident: u64,
    /// `VmHWM`
    pub resident_peak: u64,
    /// `RssAnon + RssShmem`, which no file backs.
    pub private: u64,
}

impl ProcessMemory {
    /// Of the process with this id, or else of this one.
    pub fn read(process: Option<u32>) -> Self {
        let process = process.map_or("self".into(), |id| id.to_string());
        let status = read(Path::new(&format!("/proc/{process}/status")));
        let bytes = |name| field(&status, name).unwrap_or(0) * 1024;
        Self {
            resident: bytes("VmRSS:"),
            resident_peak: bytes("VmHWM:"),
            private: bytes("RssAnon:") + bytes("RssShmem:"),
        }
    }
}

/// The bytes that this process can still take without swapping or being killed, within the machine
/// and every control group above it. The page cache counts as free.
pub fn available_host_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

/// The files of one version of control groups.
struct Controller {
    name: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

fn available_under(root: &Path) -> Option<u64> {
    let machine = field(&read(&root.join("proc/meminfo")), "MemAvailable:").map(|kib| kib * 1024);
    let memberships = read(&root.join("proc/self/cgroup"));
    let groups = memberships.lines().filter_map(|line| {
        let (names, group) = line.split_once(':')?.1.split_once(':')?;
        let controller =
            CONTROLLERS.iter().find(|it| names.split(',').any(|name| name == it.name))?;
        // A container may see only its own group, as the root.
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        folders.filter_map(|it| controller.room(&root.join(controller.mount).join(it))).min()
    });
    groups.chain(machine).min()
}

impl Controller {
    fn room(&self, group: &Path) -> Option<u64> {
        let number = |name| read(&group.join(name)).trim().parse::<u64>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let statistics = read(&group.join("memory.stat"));
        let cache: u64 = self.cache.iter().filter_map(|name| field(&statistics, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

/// Lossily, since a process's name can be any bytes.
fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn with_no_limit_it_is_the_machines() {
        let unlimited = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
            ("sys/fs/cgroup/memory.current", "5\n"),
        ];
        assert_eq!(available_with(&unlimited), Some(8192));
    }

    #[test]
    fn the_tightest_group_above_the_process_counts_and_its_cache_is_free() {
        let nested = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/job/memory.current", "100\n"),
            ("sys/fs/cgroup/pod/memory.max", "4000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "file 999\ninactive_file 500\nactive_file 200\n"),
        ];
        assert_eq!(available_with(&nested), Some(1700));
    }

    #[test]
    fn a_version_1_container_sees_its_group_as_the_root() {
        let docker = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 50\n"),
        ];
        assert_eq!(available_with(&docker), Some(1150));
    }
}

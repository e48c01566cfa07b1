//! What every Rust contender shares: the job, and the probe that times it.

use std::ffi::OsStr;
use std::fs::File;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, io, slice};

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

/// A message's payload.
#[derive(Clone, Deserialize, Serialize)]
pub struct Work {
    /// The job's place in the run, and so in the probe.
    pub n: usize,
    /// The key whose count it raises.
    pub key: String,
    /// For a transfer, a second key whose count it raises.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// How long it sleeps.
    pub ms: u64,
    /// Brings the JSON to 200 bytes.
    pub pad: String,
}

/// The shared memory in which a job notes its start. `benches/probe.py` has the layout.
#[derive(Clone, Copy)]
pub struct Probe {
    times: &'static [AtomicU64],
    runs: &'static [AtomicU8],
}

impl Probe {
    /// Maps the file that `BENCH_PROBE` names, for the rest of the process's life.
    pub fn open() -> io::Result<Self> {
        let path = env::var_os("BENCH_PROBE")
            .ok_or_else(|| io::Error::other("BENCH_PROBE is not set; run scripts/bench"))?;
        Self::map(&path)
    }

    /// The probe in which jobs note their end, if `BENCH_ENDS` names one.
    pub fn for_ends() -> io::Result<Option<Self>> {
        env::var_os("BENCH_ENDS").map(|path| Self::map(&path)).transpose()
    }

    fn map(path: &OsStr) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let map = Box::leak(Box::new(MmapRaw::map_raw(&file)?));
        let jobs = map.len() / 9;
        // SAFETY: the map is page-aligned, never unmapped, and holds 8 + 1 bytes for each job. The
        // two slices do not overlap, and atomics allow for writes by other processes.
        unsafe {
            Ok(Self {
                times: slice::from_raw_parts(map.as_mut_ptr().cast(), jobs),
                runs: slice::from_raw_parts(map.as_mut_ptr().add(8 * jobs).cast(), jobs),
            })
        }
    }

    /// Notes that job `n` starts now.
    pub fn mark(self, n: usize) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.times[n].store(now.as_nanos() as u64, Ordering::Relaxed);
        self.runs[n].fetch_add(1, Ordering::Release);
    }
}

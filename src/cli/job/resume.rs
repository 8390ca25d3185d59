//! Where a job starts: at the beginning, or at a checkpoint.

use std::time::Duration;

use anyhow::{Result, anyhow};

use super::identity::identity;
use super::setup::Setup;
use crate::atomic;
use crate::cli::checkpoints::{CHUNKS_IN_IDENTITY, REWRITTEN_MODEL, warnings_about_kept};
use crate::engine::{Checkpoints, Identity, OpenedCheckpoint, Plan, StoredCheckpoint};
use crate::jobs::{self, Request, Restored, State};
use crate::kernels::Workspace;
use crate::recipe::shell_path;

const LOST_WAVE: &str =
    "the unfinished wave in the checkpoint does not fit in this memory limit, so it starts again";

const LOST_PROBES: &str =
    "the checkpoint's probes were chosen by an earlier release, so they are measured again";

pub struct Start {
    /// An output that is a stream has none.
    pub checkpoints: Option<Checkpoints>,
    pub state: State,
    /// This says how far the job has got, if it is resumed.
    pub line: Option<String>,
    pub warnings: Vec<String>,
}

impl Start {
    pub fn new(setup: &Setup, plan: &Plan, workspace: &Workspace) -> Result<Self> {
        let request = setup.request();
        let output = setup.flags.output.path();
        let flags = &setup.flags.run;
        let mut start = Self {
            checkpoints: None,
            state: State::new(&request),
            line: None,
            warnings: vec![],
        };
        if atomic::is_stream(output) {
            return Ok(start);
        }
        let interval = flags.checkpoint_interval.map(Duration::from_secs_f64);
        let mut checkpoints = Checkpoints::beside(
            output,
            identity(setup),
            &setup.model.gguf,
            jobs::checkpoint_progress,
            interval,
        );
        if flags.resume {
            let restore =
                |content, arrays| jobs::restore(content, arrays, &request, workspace, plan);
            match checkpoints
                .resume(restore)
                .map_err(|error| with_way_to_sums(error, setup))
            {
                Ok(None) => {}
                Ok(Some(opened)) => start.resume(opened, &request),
                Err(error) if flags.dry_run => {
                    start.warnings.push(format!("a run would fail: {error:#}"))
                }
                Err(error) => return Err(error),
            }
        } else {
            start.warnings = warnings_about_kept(&checkpoints);
        }
        start.checkpoints = Some(checkpoints);
        Ok(start)
    }

    fn resume(&mut self, opened: OpenedCheckpoint<Restored>, request: &Request) {
        let Restored {
            state,
            has_lost_wave,
            has_lost_probes,
        } = opened.content;
        self.line = Some(format!(
            "resuming from {}: {}",
            opened.path.display(),
            describe(&state, request)
        ));
        self.state = state;
        if has_lost_wave {
            self.warnings.push(LOST_WAVE.into());
        }
        if has_lost_probes {
            self.warnings.push(LOST_PROBES.into());
        }
        if opened.is_model_rewritten {
            self.warnings.push(REWRITTEN_MODEL.into());
        }
    }
}

/// If this model has a checkpoint of other chunks, says how to keep its work.
fn with_way_to_sums(error: anyhow::Error, setup: &Setup) -> anyhow::Error {
    let mut settings = identity(setup);
    let [model, chunks] =
        ["model", CHUNKS_IN_IDENTITY].map(|name| Identity::from_iter(settings.remove_entry(name)));
    let stored = StoredCheckpoint::all_beside(setup.flags.output.path());
    let has_other_chunks =
        |stored: &&StoredCheckpoint| stored.is_of(&model) && !stored.is_of(&chunks);
    match stored.iter().find(has_other_chunks) {
        Some(StoredCheckpoint { path, .. }) => anyhow!(
            "{error:#}. A new release may cut the same data differently. To write its finished chunks as an imatrix: \
             lim-imatrix -m {} --in-file {} -o finished.dat",
            shell_path(&setup.model.gguf.path().to_string_lossy()),
            shell_path(&path.to_string_lossy())
        ),
        None => error,
    }
}

fn describe(state: &State, request: &Request) -> String {
    let mut words = format!(
        "{} chunks of {} are done",
        state.findings.totals.chunks,
        request.chunks.len()
    );
    let (done, total) = state.probe_work(request);
    if state.findings.is_probing(request) && total > 0.0 {
        words += &format!(", and {:.0}% of the probing", 100.0 * done / total);
    }
    if let Some(stage) = state.stage() {
        words += &format!(", with a wave at layer {stage}");
    }
    words
}

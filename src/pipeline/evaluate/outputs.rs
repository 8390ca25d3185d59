//! The files that `evaluate` writes.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};

use crate::atomic::{self, OutputGuard};
use crate::pipeline::outputs::{FileKind, Replace};
use crate::report::{self, EvaluationReport};

#[derive(Clone, Copy, Default)]
pub struct EvaluationOutputs<'a> {
    pub html: Option<&'a Path>,
    pub svg: Option<&'a Path>,
    /// The file that keeps the figures from run to run.
    pub results: Option<&'a Path>,
}

impl EvaluationOutputs<'_> {
    /// Writes the page and the plot from the kept results alone, and has them printed.
    pub fn show_kept(
        self,
        replace: Replace,
        is_dry_run: bool,
        print: impl FnOnce(&EvaluationReport) -> Result<()>,
    ) -> Result<()> {
        let Some(path) = self.results else {
            bail!("there is no file to evaluate");
        };
        let report = EvaluationReport::read(path)?;
        let mut guard = OutputGuard::default();
        guard.protect([path], "the results");
        let pages = Self {
            results: None,
            ..self
        };
        pages.check(&mut guard, replace, is_dry_run, &report)?;
        print(&report)?;
        match is_dry_run {
            true => Ok(()),
            false => pages.write_pages(&report),
        }
    }

    /// Refuses an output that would replace anything but an earlier one for the report's base.
    pub(super) fn check(
        self,
        guard: &mut OutputGuard,
        replace: Replace,
        is_dry_run: bool,
        report: &EvaluationReport,
    ) -> Result<()> {
        for path in [self.results, self.html, self.svg].into_iter().flatten() {
            guard.add_output(path)?;
            if !is_dry_run {
                guard.lock(path)?;
            }
        }
        let base = report.base();
        if let Some(path) = self.html {
            replace.check(path, FileKind::Page, || {
                report::is_evaluation_page_of(path, base)
            })?;
        }
        if let Some(path) = self.svg {
            replace.check(path, FileKind::Plot, || {
                report::is_plot_of(path, &base.fingerprint)
            })?;
        }
        Ok(())
    }

    /// Gives the kept results in place of the `new` ones, if there are any. With `--force`, any that do not fit are
    /// dropped.
    pub(super) fn kept_or(
        self,
        new: EvaluationReport,
        replace: Replace,
    ) -> Result<EvaluationReport> {
        let has_data = |path: &&Path| path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        let Some(path) = self.results.filter(has_data) else {
            return Ok(new);
        };
        let read = || {
            let kept = EvaluationReport::read(path)?;
            for (setting, value) in &new.identity {
                if kept.identity.get(setting) != Some(value) {
                    bail!("{} was measured with a different {setting}", path.display());
                }
            }
            Ok(kept)
        };
        match read() {
            Ok(kept) => Ok(kept),
            Err(_) if replace.force => Ok(new),
            Err(error) => bail!("{error:#}; choose another name, or give --force to replace it"),
        }
    }

    pub(super) fn write_results(self, report: &EvaluationReport) -> Result<()> {
        write(self.results, |out| report.write_results(out))
    }

    pub(super) fn write_pages(self, report: &EvaluationReport) -> Result<()> {
        write(self.html, |out| report::write_evaluation_html(report, out))?;
        write(self.svg, |out| report::write_plot(report, out))
    }
}

fn write(path: Option<&Path>, content: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    path.map_or(Ok(()), |path| atomic::replace(path, content))
}

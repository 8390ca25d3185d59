//! The manual page: one page for the main job and all subcommands.

use std::io::Write;

use anyhow::Result;
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

pub fn write(command: Command, source: &str, out: &mut dyn Write) -> Result<()> {
    // clap_mangen takes a flag that the short help hides to have no description.
    let show_all = |command: Command| command.mut_args(|flag| flag.hide_short_help(false));
    let mut command = show_all(command)
        .mut_subcommands(show_all)
        .disable_help_subcommand(true);
    command.build();

    let page = Man::new(command.clone()).source(source);
    page.render_title(out)?;
    page.render_name_section(out)?;
    write_usage(Roff::new().control("SH", ["SYNOPSIS"]), &command, out)?;
    page.render_options_section(out)?;
    for subcommand in command.get_subcommands() {
        let mut roff = Roff::new();
        let heading = format!("SUBCOMMAND {}", subcommand.get_name());
        let about = subcommand.get_about().unwrap_or_default().to_string();
        roff.control("SH", [heading.as_str()]);
        roff.text([roman(about)]).control("PP", []);
        write_usage(&mut roff, subcommand, out)?;
        // The flags belong under the subcommand's own heading.
        let mut options = vec![];
        Man::new(subcommand.clone()).render_options_section(&mut options)?;
        let options = String::from_utf8(options)?.replace(".SH OPTIONS\n", "");
        out.write_all(options.as_bytes())?;
    }
    Ok(page.render_extra_section(out)?)
}

fn write_usage(roff: &mut Roff, command: &Command, out: &mut dyn Write) -> Result<()> {
    let usage = command.clone().render_usage().to_string();
    for line in usage.trim_start_matches("Usage:").lines() {
        roff.text([bold(line.trim())]).control("br", []);
    }
    Ok(roff.to_writer(out)?)
}

//! Reports, and the rankings, recipes and pages made from them.

mod commands;
mod fixtures;
mod ladders;
mod machines;
mod pages;
mod quantizer;
mod reports;

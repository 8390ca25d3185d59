//! Reports, and the rankings, recipes and pages made from them.

mod commands;
mod fixtures;
mod ladders;
mod pages;
mod quantizer;
mod reports;

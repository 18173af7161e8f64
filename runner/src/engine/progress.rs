//! How the engine tells its caller what is going on.

use burn_meter::events::{Event, Pass};

pub trait Progress {
    /// A line for the user.
    fn tell(&self, text: &str);

    /// Shows the steps of a worker, until the result is dropped.
    fn of_run(&self, title: String, steps: u32) -> Box<dyn RunProgress>;

    /// Shows what a command is waiting for, until the result is dropped. Calling the result names the next stage.
    fn of_wait(&self, stage: &str) -> Box<dyn Fn(&str)>;
}

pub trait RunProgress {
    /// A worker may train its job several times, each time for another purpose.
    fn begin(&self, pass: Option<Pass>);

    fn show(&self, event: &Event);
}

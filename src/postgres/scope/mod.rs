//! The public calls. Each hands its work to `call`, through the features that its terms name.

mod calls;
mod executor;
mod loans;
mod methods;
mod terms;

pub use executor::Executor;
pub use terms::Scope;

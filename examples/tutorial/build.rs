//! Takes the code out of the tutorial, so that it stands only there.

use std::path::PathBuf;
use std::{env, fs};

const PAGE: &str = "../../docs/tutorial.md";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed={PAGE}");
    let page = fs::read_to_string(PAGE)?;
    let blocks = |language| {
        let all = page.split("```").skip(1).step_by(2);
        Vec::from_iter(all.filter_map(|block| block.strip_prefix(language)))
    };
    let mut program = blocks("rust").concat();
    program += &format!(
        "#[cfg(test)] pub const SQL: &[&str] = &{:?};",
        blocks("sql")
    );
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    fs::write(out.join("tutorial.rs"), program)
}

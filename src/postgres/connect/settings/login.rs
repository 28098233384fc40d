//! What goes into the startup message and authentication.

use tokio_postgres::Config;
use tokio_postgres::config::ChannelBinding;

use super::Params;
use crate::Error;

const BINDINGS: &[(&str, ChannelBinding)] = &[
    ("disable", ChannelBinding::Disable),
    ("prefer", ChannelBinding::Prefer),
    ("require", ChannelBinding::Require),
];

pub(super) fn read(params: &Params, pooler: bool) -> Result<Config, Error> {
    let mut login = Config::new();
    if let Some(user) = params.get("user") {
        login.user(user);
    }
    if let Some(password) = params.get("password") {
        login.password(password);
    }
    if let Some(dbname) = params.get("dbname") {
        // psql takes a whole connection string here. Sent as a name, it would come back in the
        // server's error, password included.
        if dbname.contains("://") || dbname.contains("password=") {
            return Err(params.invalid("dbname", "must be a name, not a connection string"));
        }
        login.dbname(dbname);
    }
    let fallback_name = params.get("fallback_application_name");
    if let Some(name) = params.get("application_name").or(fallback_name) {
        login.application_name(name);
    }
    if let Some(options) = options(params, pooler) {
        login.options(options);
    }
    if let Some(binding) = params.choice("channel_binding", BINDINGS)? {
        login.channel_binding(binding);
    }
    // The driver can insist on one method only: SCRAM, by requiring channel binding.
    if let Some(methods) = params.get("require_auth")
        && !(methods == "scram-sha-256" && login.get_channel_binding() == ChannelBinding::Require)
    {
        return Err(params.invalid(
            "require_auth",
            "is supported only as scram-sha-256, together with channel_binding=require",
        ));
    }
    Ok(login)
}

fn options(params: &Params, pooler: bool) -> Option<String> {
    // PgBouncer refuses any option, and `public` is on the default search path already.
    let schema = params
        .get("schema")
        .filter(|&schema| !(pooler && schema == "public"));
    match (params.get("options"), schema.map(search_path)) {
        (Some(options), Some(path)) => Some(format!("{options} {path}")),
        (options, path) => path.or(options.map(str::to_owned)),
    }
}

/// Quoted as an identifier, then escaped for the server's splitting of options at spaces.
fn search_path(schema: &str) -> String {
    let mut option = String::from("-c search_path=");
    for c in format!("\"{}\"", schema.replace('"', "\"\"")).chars() {
        if c == '\\' || c.is_whitespace() {
            option.push('\\');
        }
        option.push(c);
    }
    option
}

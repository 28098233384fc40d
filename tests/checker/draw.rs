//! Drawing a program from a seed.
//!
//! Each program first draws a few features, and then uses only those (swarm testing). So the same
//! statement comes again under other settings, and any two features soon meet.

use fastrand::Rng;

use crate::program::{Call, Fault, Method, Program, Round, Route, Step, Style, Term, Way};
use crate::sql::{self, Sql};

const WAYS: &[Way] = &[
    Way::Statement,
    Way::Statement,
    Way::ScopeTransaction,
    Way::ScopeTransaction,
    Way::PoolTransaction,
    Way::Get,
    Way::Run,
    Way::ScopeGet,
    Way::ScopeGet,
    Way::ScopeRun,
    Way::ScopeRun,
];
const OWN_METHODS: &[Method] = &[
    Method::Execute,
    Method::Execute,
    Method::Query,
    Method::Query,
    Method::Query,
    Method::QueryOne,
    Method::QueryOpt,
];
const DRIVER_METHODS: &[Method] = &[
    Method::Execute,
    Method::QueryOne,
    Method::QueryTyped,
    Method::SimpleQuery,
    Method::PrepareCached,
    Method::PrepareCached,
    Method::Stream,
    Method::FirstRow,
    Method::CopyOut,
];
const TERMS: &[Term] = &[
    Term::ExactlyOnce,
    Term::ExactlyOnce,
    Term::ExactlyOnce,
    Term::Idempotent,
    Term::TimeoutMillis(5),
    Term::MaxAttempts(1),
    Term::RepeatableRead,
    Term::Serializable,
    Term::ReadOnly,
    Term::Shared,
    Term::Replicas,
    Term::After,
    Term::MaxLag,
];
const FAULTS: &[Fault] = &[
    Fault::CutRequest,
    Fault::CutReply,
    Fault::ProxyError,
    Fault::Cancel,
    Fault::Ddl,
    Fault::Conflict,
];

#[derive(Clone, Copy)]
enum Shape {
    Own,
    Driver,
    Batch,
    Copy,
    Atomic,
    Join,
}

const SHAPES: &[Shape] = &[
    Shape::Own,
    Shape::Own,
    Shape::Driver,
    Shape::Driver,
    Shape::Batch,
    Shape::Copy,
    Shape::Atomic,
    Shape::Atomic,
    Shape::Join,
    Shape::Join,
];

/// What the borrow checker allows at a place in the caller's code.
#[derive(Clone, Copy)]
struct Place {
    way: Way,
    depth: usize,
    is_joined: bool,
}

struct Draw {
    rng: Rng,
    statements: Vec<Sql>,
    control: Vec<(&'static str, &'static str)>,
    ways: Vec<Way>,
    shapes: Vec<Shape>,
    own_methods: Vec<Method>,
    driver_methods: Vec<Method>,
    terms: Vec<Term>,
    settings: Vec<(&'static str, [&'static str; 2])>,
    migrations: Vec<&'static str>,
    faults: Vec<Fault>,
    ignores_errors: bool,
    drops_futures: bool,
    slow_commits: bool,
    earlier_calls: Vec<Call>,
}

pub fn program(seed: u64) -> Program {
    use Route::{Direct, PgBouncer, PgBouncerWithStatements};
    use Style::{Commented, Long, Lowercase, Plain};
    let mut rng = Rng::with_seed(seed);
    let route = one(
        &mut rng,
        &[Direct, Direct, Direct, PgBouncer, PgBouncerWithStatements],
    );
    let hooks = match route {
        Direct => sql::HOOKS,
        _ => &sql::HOOKS[..1],
    };
    Program {
        route,
        extra_connections: one(&mut rng, &[0, 0, 1, 2]),
        hook: (rng.u8(..6) == 0).then(|| one(&mut rng, hooks).into()),
        style: one(&mut rng, &[Plain, Plain, Plain, Lowercase, Commented, Long]),
        rounds: Draw::new(rng, route).rounds(),
    }
}

fn one<T: Clone>(rng: &mut Rng, list: &[T]) -> T {
    list[rng.usize(..list.len())].clone()
}

/// How many is drawn from `counts`.
fn some<T: Clone>(rng: &mut Rng, list: &[T], counts: &[usize]) -> Vec<T> {
    let count = one(rng, counts);
    rng.choose_multiple(list.iter().cloned(), count)
}

impl Draw {
    fn new(mut rng: Rng, route: Route) -> Self {
        let mut statements = vec![sql::PLAIN_WRITE];
        statements.extend(some(&mut rng, sql::WRITES, &[0, 1, 2, 2]));
        statements.extend(some(&mut rng, sql::READS, &[0, 1, 2, 2]));
        statements.extend(some(&mut rng, sql::FAILURES, &[0, 0, 1]));
        statements.extend(some(&mut rng, sql::SESSION_STATE, &[0, 0, 0, 1, 2]));
        statements.extend(some(&mut rng, sql::TRANSACTION_STATE, &[0, 0, 0, 0, 1]));
        statements.retain(|text| route == Route::Direct || *text != sql::HIDDEN_STATE);
        let mut migrations = sql::MIGRATIONS.to_vec();
        migrations.retain(|(table, _)| statements.iter().any(|text| text.contains(table)));
        let migrations = some(&mut rng, &migrations, &[0, 2]);
        Self {
            statements: statements.into_iter().map(Sql::from).collect(),
            control: some(&mut rng, sql::TRANSACTION_CONTROL, &[0, 0, 0, 0, 1, 2]),
            ways: some(&mut rng, WAYS, &[1, 2, 3]),
            shapes: some(&mut rng, SHAPES, &[1, 2, 4, 6]),
            own_methods: some(&mut rng, OWN_METHODS, &[1, 2]),
            driver_methods: some(&mut rng, DRIVER_METHODS, &[1, 2]),
            terms: some(&mut rng, TERMS, &[0, 1, 2, 3]),
            settings: some(&mut rng, sql::SETTINGS, &[0, 1, 2, 3]),
            migrations: migrations.into_iter().map(|(_, ddl)| ddl).collect(),
            faults: some(&mut rng, FAULTS, &[0, 1, 1, 2]),
            ignores_errors: rng.bool(),
            drops_futures: rng.u8(..8) == 0,
            slow_commits: rng.u8(..3) == 0,
            earlier_calls: Vec::new(),
            rng,
        }
    }

    fn rounds(mut self) -> Vec<Round> {
        let mut rounds = self.several(2, 5, Self::round);
        for round in &mut rounds[1..] {
            round.migration = self.migrations.pop_if(|_| self.rng.bool()).map(Into::into);
        }
        rounds
    }

    fn round(&mut self) -> Round {
        let count = one(&mut self.rng, &[1, 1, 2, 3]);
        let mut round = Round {
            callers: self.several(count, count, |draw| draw.several(1, 2, Self::call)),
            slow_commits: self.slow_commits,
            ..Round::default()
        };
        let steps = round.calls().flat_map(|call| &call.steps);
        let steps = steps.flat_map(Step::all).count();
        round.fault = self.rng.choice(&self.faults).map(|&fault| match fault {
            Fault::Conflict => (fault, self.rng.usize(..steps)),
            // About as many as the round sends or receives.
            _ => (fault, self.rng.usize(..6 * steps + 10 * count)),
        });
        round
    }

    fn call(&mut self) -> Call {
        // An app makes the same call again and again, for other tenants and after migrations.
        let earlier = self
            .rng
            .choice(self.earlier_calls.clone())
            .filter(|_| self.rng.bool());
        let way = earlier
            .as_ref()
            .map_or(one(&mut self.rng, &self.ways), |call| call.way);
        let place = Place {
            way,
            depth: 0,
            is_joined: false,
        };
        let mut terms = self.terms.clone();
        for (name, values) in &self.settings {
            terms.push(Term::Set((*name).into(), one(&mut self.rng, values).into()));
        }
        terms.retain(|term| match way {
            Way::Statement | Way::ScopeTransaction | Way::ScopeRun => self.rng.u8(..3) > 0,
            Way::PoolTransaction | Way::Run => *term == Term::Idempotent,
            Way::ScopeGet => *term != Term::Idempotent && self.rng.u8(..3) > 0,
            Way::Get => false,
        });
        terms.dedup();
        let call = Call {
            way,
            terms,
            polls: (self.drops_futures && self.rng.bool()).then(|| self.rng.usize(1..8)),
            steps: match (earlier, way) {
                (Some(call), _) => call.steps,
                (None, Way::Statement) => vec![self.step(place)],
                (None, _) => self.sequence(place),
            },
        };
        self.earlier_calls.push(call.clone());
        call
    }

    fn sequence(&mut self, place: Place) -> Vec<Step> {
        let steps = self.several(1, 3 - place.depth.min(1), |draw| draw.ignored_or_not(place));
        let as_batch = self.rng.bool();
        self.with_control(steps, place, |sql| match as_batch {
            true => Step::Batch(vec![sql]),
            false => Step::Own(Method::Execute, sql),
        })
    }

    fn ignored_or_not(&mut self, place: Place) -> Step {
        let step = self.step(place);
        match self.ignores_errors && self.rng.bool() {
            true => Step::Ignore(Box::new(step)),
            false => step,
        }
    }

    fn step(&mut self, place: Place) -> Step {
        let mut shapes = self.shapes.clone();
        shapes.retain(|shape| place.allows(*shape));
        let inside = Place {
            depth: place.depth + 1,
            ..place
        };
        match self.rng.choice(shapes).unwrap_or(Shape::Own) {
            Shape::Own => Step::Own(one(&mut self.rng, &self.own_methods), self.statement(place)),
            Shape::Driver => {
                let (method, sql) = (
                    one(&mut self.rng, &self.driver_methods),
                    self.statement(place),
                );
                match method == Method::CopyOut && !sql.starts_with(&["SELECT", "TABLE"]) {
                    true => Step::Driver(Method::Query, sql),
                    false => Step::Driver(method, sql),
                }
            }
            Shape::Batch => {
                let statements = self.several(1, 3, |draw| draw.statement(place));
                Step::Batch(self.with_control(statements, place, |sql| sql))
            }
            Shape::Copy => Step::Copy(one(&mut self.rng, sql::COPY_TABLES).into()),
            Shape::Atomic => Step::Atomic(self.sequence(inside)),
            Shape::Join => {
                let joined = Place {
                    is_joined: true,
                    ..inside
                };
                Step::Join(self.several(2, 3, |draw| draw.ignored_or_not(joined)))
            }
        }
    }

    /// Joined steps run in no set order, so none of them may change what the others do.
    fn statement(&mut self, place: Place) -> Sql {
        let mut statements = self.statements.clone();
        if let Some(&(first, last)) = self.rng.choice(&self.control) {
            statements.push(one(&mut self.rng, &[first, last]).into());
        }
        statements
            .retain(|sql| !(place.is_joined && (sql.is_state() || sql.is_transaction_control())));
        one(&mut self.rng, &statements)
    }

    fn with_control<T>(
        &mut self,
        mut inner: Vec<T>,
        place: Place,
        make: impl Fn(Sql) -> T,
    ) -> Vec<T> {
        let pair = self.rng.choice(&self.control);
        if let Some(&(first, last)) = pair.filter(|_| !place.is_joined && self.rng.bool()) {
            let start = self.rng.usize(..inner.len());
            inner.insert(self.rng.usize(start + 1..=inner.len()), make(last.into()));
            inner.insert(start, make(first.into()));
        }
        inner
    }

    fn several<T>(&mut self, least: usize, most: usize, draw: impl Fn(&mut Self) -> T) -> Vec<T> {
        let count = self.rng.usize(least..=most);
        (0..count).map(|_| draw(self)).collect()
    }
}

impl Place {
    fn allows(self, shape: Shape) -> bool {
        match shape {
            Shape::Own | Shape::Batch => true,
            _ if self.way == Way::Statement => false,
            Shape::Driver | Shape::Copy => true,
            _ if self.depth > 1 => false,
            Shape::Join => !self.is_joined,
            // The driver's transactions and savepoints need `&mut`.
            Shape::Atomic => match self.way {
                Way::ScopeTransaction => true,
                Way::PoolTransaction => false,
                _ => !self.is_joined,
            },
        }
    }
}

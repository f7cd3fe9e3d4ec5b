import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit import redaction
from kit.errors import KitError
from kit.redaction import MASK, Redactor, add_pattern, add_secret, redact, redact_value

BODY = "Zx81" * 9
# (text, the part that must go). Built from pieces, so that no scanner takes this file for a leak.
LEAKS = [
    (f"Incorrect API key provided: sk-proj-{BODY}.", BODY),
    (f"sk-ant-api03-{BODY}", BODY),
    (f"hf_{BODY}", BODY),
    (f"https://ghp_{BODY}@example.com/repo.git", BODY),
    ("AKIA" + "Q7" * 8, "Q7Q7"),
    (f"xoxb-{BODY}", BODY),
    (f"eyJ{BODY}.eyJ{BODY}.{BODY}", BODY),
    (f"Authorization: Bearer {BODY}", BODY),
    ("authorization: basic dXNlcjpodW50ZXIy", "dXNlcjpodW50ZXIy"),
    ("postgresql://app:hunter2@db.example.com/app", "hunter2"),
    ("redis://:p@ss@cache.example.com", "p@ss"),
    (f"https://example.com/v1?key={BODY}&page=2", BODY),
    (f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----", BODY),
    (f"-----BEGIN PRIVATE KEY-----\n{BODY} cut off", BODY),
    ("LM(api_key='plain words')", "plain words"),
    ('{"Password": "open sesame"}', "open sesame"),
    ("host=db password=hunter22 user=app", "hunter22"),
    ("my password: hunter22", "hunter22"),
    (f"X-Api-Key: {BODY}", BODY),
    ("password=correct_horse", "correct_horse"),
    ("password=$2b$12$Zx81Zx81", "Zx81"),
    ("password=@dm1nZx81", "Zx81"),
    ("password=Tr0ub(4dor", "4dor"),
    (f"sk-MADEUPABCDE{BODY}", BODY),
]
ORDINARY = [
    "The bearer of bad news bought a task-force-management-handbook.",
    "max_tokens=100000 and input_tokens: 12345678",
    "I forgot my password: what should I do?",
    "http://localhost:8000/users/a@example.com",
    "Her secret: patience. The key: practice. A basic guide to Asia.",
    "sk-learn-compatible-estimators",
    "UPDATE users SET password=:new_hash WHERE id=:id",
    "UPDATE users SET password=crypt(:pw), secret=@secret, api_key=%(key)s",
    "connect(password=new_password, api_key=os.environ['KEY'], secret=settings.SECRET, auth_token=args.token)",
    "if password==confirmation: login(password=hashedPassword)",
    "export API_KEY=$OPENAI_API_KEY PASSWORD=${DB_PASSWORD} SECRET=<your-secret>",
    "OpenAI(api_key='YOUR_API_KEY'), password='********', secret: '{{ vault.secret }}'",
    "postgresql://app:{password}@db/app and redis://:<password>@cache",
    "Authorization: Bearer YOUR_ACCESS_TOKEN, or sk-XXXXXXXXXXXXXXXXXXXXXXXX",
]


@pytest.fixture(autouse=True)
def nothing_added(monkeypatch):
    monkeypatch.setattr(redaction, "_added_patterns", [])


@pytest.mark.parametrize(("text", "secret"), LEAKS)
def test_secrets_go_from_text_and_from_json(text, secret):
    assert secret not in redact(text)
    assert MASK in redact(text)
    assert json.loads(Redactor().json(json.dumps([text]))) == [redact(text)]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_fields_are_masked_by_name_at_any_depth():
    state = {"user": "ada", "calls": [({"OPENAI_API_KEY": "x", "token": "a1b2c3d4e5f6g7"},)], "token": "cat", "n": 3}
    masked = [({"OPENAI_API_KEY": MASK, "token": MASK},)]
    assert redact_value(state) == {"user": "ada", "calls": masked, "token": "cat", "n": 3}


def test_values_of_secret_looking_variables_are_masked_as_soon_as_they_are_set(monkeypatch):
    text = 'we"ird välue, question, true'
    assert redact(text) == text
    for name, value in {"ACME_TOKEN": 'we"ird välue', "SORT_KEY": "question", "USE_SECRET": "true"}.items():
        monkeypatch.setenv(name, value)
    assert redact(text) == f"{MASK}, question, true"
    for ascii_only in (True, False):
        assert json.loads(Redactor().json(json.dumps(text, ensure_ascii=ascii_only))) == redact(text)


def test_a_password_that_is_a_plain_word_is_masked_only_where_it_is_given_as_one(monkeypatch):
    for name, value in {"DB_PASSWORD": "password", "PG_PASS": "sunshine", "APP_SECRET": "card_lost"}.items():
        monkeypatch.setenv(name, value)
    ordinary = ["password_reset", "I forgot my password.", "Sunday brings sunshine", "card_lost_abroad"]
    assert redact_value(ordinary) == ordinary
    assert redact("The password is sunshine; app:sunshine@db") == f"The password is {MASK}; app:{MASK}@db"
    assert redact("signed with card_lost") == f"signed with {MASK}"


def test_a_field_with_an_everyday_name_keeps_everyday_words():
    ordinary = {"prior_authorization": "approved", "credentials": "MD, PhD", "cookie": "chocolate chip"}
    ordinary |= {"has_password": "yes", "secret": "The butler did it.", "api_key": "<your key>"}
    assert redact_value(ordinary) == ordinary
    secret = {"authorization": "Bearer abc", "credentials": "ada:hunter2", "cookie": "id=7", "secret": "swordfish"}
    assert redact_value(secret) == dict.fromkeys(secret, MASK)


def test_users_add_patterns_and_values():
    add_pattern(r"(ACME)-\d{4}")
    add_secret("no telling shape")
    assert redact("ACME-1234 has no telling shape") == f"{MASK} has {MASK}"


@pytest.mark.parametrize(("pattern", "cause"), [("(", "not a regular expression"), ("a*", "matches empty text")])
def test_a_bad_pattern_is_refused(pattern, cause):
    with pytest.raises(KitError, match=cause):
        add_pattern(pattern)


texts = st.lists(st.sampled_from([text for text, _ in LEAKS] + ORDINARY) | st.text(max_size=5), max_size=3).map(
    "\n".join
)
names = st.sampled_from(["password", "Token", "api-key", "cookie", "credentials", "note"])
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=5
)


@given(values)
def test_the_shortcut_for_json_misses_nothing(value):
    assert json.loads(Redactor().json(json.dumps(value, ensure_ascii=False))) == redact_value(value)


@pytest.mark.parametrize(
    "piece", ["://a:", "eyJ", "sk-", "bearer ", "password: ", "secret='", "-----BEGIN private key"]
)
def test_long_runs_of_near_misses_are_searched_to_the_end(piece):
    assert BODY not in redact(piece * 20_000 + f"\nhf_{BODY}")

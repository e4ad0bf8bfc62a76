"""Two tenants share the system prompt of `make serve`, and nothing after it.

python examples/two_tenants.py ACME_KEY GLOBEX_KEY [URL]
"""

import json
import sys
from pathlib import Path
from urllib.request import Request, urlopen

SYSTEM = Path(__file__).with_name("support-prompt.txt").read_text().strip()
PRIVATE = (
    "My name is Ada Quill and my order is 7731. The rear brake on the green tandem that I bought on the "
    "third of May has begun to squeal on every hill. Can I still return it?"
)


def ask(url: str, key: str) -> str:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PRIVATE}]
    body = json.dumps({"messages": messages, "max_tokens": 16}).encode()
    with urlopen(Request(f"{url}/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})) as reply:
        usage = json.load(reply)["usage"]
    return f"{usage['prompt_tokens_details']['cached_tokens']:>3} of {usage['prompt_tokens']} tokens cached"


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    acme, globex, url = [*sys.argv[1:], "http://127.0.0.1:8000"][:3]
    print("acme asks:             ", ask(url, acme))
    print("acme asks again:       ", ask(url, acme))
    print("globex sends the same: ", ask(url, globex))

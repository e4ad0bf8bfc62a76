import os
import re
import subprocess
import sys

from examples import rag


def test_each_tenant_answers_from_its_own_documents_and_hits_only_its_own_cache(server):
    keys = {f"{tenant.upper()}_KEY": key for tenant, key in server.keys.items()}
    done = subprocess.run(
        [sys.executable, rag.__file__, server.url], env=os.environ | keys, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    rows = re.findall(
        r"^(\w+): .+\n  source: (\w+) gives a refund.*\n  cached tokens: (\d+)", done.stdout, re.M
    )
    assert [(tenant, source, int(cached) > 0) for tenant, source, cached in rows] == [
        ("acme", "Acme", False),
        ("acme", "Acme", True),
        ("globex", "Globex", False),
        ("globex", "Globex", True),
    ]

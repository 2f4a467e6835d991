"""`opledger upload`."""

from opledger.cli.terminal import out, print_json, say
from opledger.storage.store import Store
from opledger.words import plural


def upload_spool(ledger: str, json: bool) -> int:
    uploaded, held = Store.existing(ledger).recover()
    if json:
        print_json({"ok": not held, "uploaded": uploaded, "held": held})
    else:
        left = "" if held else " This machine's spool holds no more for it."
        say(out, "Uploaded", "bold green", f"{plural(uploaded, 'file')} to {ledger}.{left}")
        for reason in held:
            say(out, "Held:", "bold red", reason)
    return int(bool(held))

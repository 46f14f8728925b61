"""`python -m nasc_kernels`: print the versions and the state of each back end."""

from nasc_kernels.runtime.environment import describe


def main() -> None:
    found = describe()
    rows = {name: version or "not installed" for name, version in found["versions"].items()}
    rows["system"] = found["system"]
    rows["processor"] = f"{found['cpu']}, {found['threads']} of {found['cores']} threads in use"
    rows["GPUs"] = ", ".join(found["gpus"]) or "none"
    rows |= {f"{name} back end": state for name, state in found["backends"].items()}
    for name, value in rows.items():
        print(f"{name:<20}{value}")


if __name__ == "__main__":
    main()

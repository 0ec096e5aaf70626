from safepoint.cli.main import main

main()

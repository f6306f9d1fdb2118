from bmc_platform.cli.main import main

main()
